"""Content that comes as a list of text and image parts."""

from collections.abc import Sequence

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.images import load_image_url
from radixserve.handler.api.openai.schema import ContentPart, ImageUrl, JsonObject

Content = str | list[ContentPart | str]


def content_text(field: str, content: Content, separator: str) -> str:
    if isinstance(content, str):
        return content
    return separator.join(_part_text(f"{field}[{index}]", part) for index, part in enumerate(content))


def content_with_images(field: str, content: Content, image_hosts: Sequence[str]) -> str | list[JsonObject]:
    """The engine's parts if there is an image, which may take seconds to fetch, and otherwise the text."""
    if isinstance(content, str) or not any(map(_is_image, content)):
        return content_text(field, content, "\n")
    return [
        _image_part(f"{field}[{index}].image_url", part.image_url, image_hosts)
        if isinstance(part, ContentPart) and _is_image(part)
        else {"type": "text", "text": _part_text(f"{field}[{index}]", part)}
        for index, part in enumerate(content)
    ]


def _is_image(part: ContentPart | str) -> bool:
    return isinstance(part, ContentPart) and part.type == "image_url"


def _image_part(field: str, source: ImageUrl | str | None, image_hosts: Sequence[str]) -> JsonObject:
    if source is None:
        raise RequestError(field, "is required")
    source = ImageUrl(source) if isinstance(source, str) else source
    with renamed_fields({"messages": field}):
        return {"type": "image", "image": load_image_url(source.url, image_hosts), "detail": source.detail}


def _part_text(field: str, part: ContentPart | str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "refusal"):
        raise RequestError(field, f"parts of type {part.type[:40]!r} are not supported here: send text")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise RequestError(f"{field}.{part.type}", "is required")
    return text
