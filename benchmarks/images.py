"""Time to the first token of a first and of a repeated question about one picture, on the bare engine."""

import argparse
import io
import statistics
import time
from typing import Any

from PIL import Image, ImageDraw

from radixserve.engine import LLM, SamplingParams

FIRST_QUESTION = "What shapes are in this picture?"
LATER_QUESTIONS = ("What colour is the circle?", "Is there a square?", "Describe the background.")


def draw_picture(background: str) -> bytes:
    picture = Image.new("RGB", (1024, 512), background)
    pen = ImageDraw.Draw(picture)
    pen.ellipse((100, 100, 400, 400), fill="red")
    pen.rectangle((600, 120, 880, 400), fill="blue")
    file = io.BytesIO()
    picture.save(file, "JPEG")
    return file.getvalue()


def ask(llm: LLM, picture: bytes, detail: str, question: str) -> tuple[float, str]:
    """The seconds from the file's bytes to one token, and how much of the prompt was cached."""
    content: list[dict[str, Any]] = [
        {"type": "image", "image": picture, "detail": detail},
        {"type": "text", "text": question},
    ]
    params = SamplingParams(temperature=0, max_tokens=1)
    started = time.perf_counter()
    (completion,) = llm.chat([{"role": "user", "content": content}], params, progress=False)
    seconds = time.perf_counter() - started
    if completion.usage is None:
        raise SystemExit(completion.error)
    return seconds, f"{completion.usage.cached_tokens} of {completion.usage.prompt_tokens} tokens cached"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    options = parser.parse_args()

    llm = LLM(options.model)
    ask(llm, draw_picture("grey"), "low", FIRST_QUESTION)  # another picture, to warm the vision tower up
    for detail in ("low", "high"):
        picture = draw_picture("white")
        first_seconds, first_cached = ask(llm, picture, detail, FIRST_QUESTION)
        later = [ask(llm, picture, detail, question) for question in LATER_QUESTIONS]
        later_seconds = statistics.median(seconds for seconds, _ in later)
        print(
            f"detail {detail}: first {first_seconds:.2f} s ({first_cached}), "
            f"repeated {later_seconds:.3f} s ({later[0][1]}), {first_seconds / later_seconds:.0f}x"
        )


if __name__ == "__main__":
    main()
