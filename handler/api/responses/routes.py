"""The /responses endpoint, and the stored responses below it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from msgspec import Raw
from msgspec.json import encode

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.blocks.body import blocks_job, parse_blocks_body
from radixserve.handler.api.blocks.writer import left_out_tools
from radixserve.handler.api.core.body import read_fields
from radixserve.handler.api.core.conversation import Conversation, effort_variables
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.jobs import GenerationJob, generate
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Route, Task
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.errors import write_error
from radixserve.handler.api.responses.history import WHY_GONE, History
from radixserve.handler.api.responses.items import messages
from radixserve.handler.api.responses.schema import Item, ResponsesBody, Tool
from radixserve.handler.api.responses.store import ResponseStore, StoredResponse
from radixserve.handler.api.responses.tools import Toolbox
from radixserve.handler.api.responses.writer import ResponseWriter

STORED_ROUTE = "responses/ID"
STORED_PATH = re.compile(r"responses/resp_\w+")

_REFUSED = {
    "background": "keep the connection open, or stream",
    "conversation": "use previous_response_id",
    "prompt": "send instructions and input",
}
_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "top_logprobs"),
    *("tool_choice", "parallel_tool_calls", "reasoning", "metadata", "store"),
)


def responses_routes(store: ResponseStore) -> dict[str, Route]:
    return {
        "responses": Route("generation", partial(_create, store), write_error, "chat"),
        STORED_ROUTE: Route("query", partial(_retrieve_or_delete, store), write_error),
    }


def _create(store: ResponseStore, call: Call) -> Task:
    fields = read_fields(call.request.body)
    body, names = parse_blocks_body(fields, ResponsesBody)
    call = call.for_model(body.model)
    for name, advice in _REFUSED.items():
        if getattr(body, name):
            raise RequestError(name, f"is not supported by this server: {advice}")
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    echo = {name: getattr(body, name) for name in _ECHOED} | {"truncation": "disabled"}
    echo["text"] = {"format": fields.get("text", {}).get("format") or {"type": "text"}}

    def start() -> Task:
        history = History(store, call.tenant)
        earlier = history.up_to(body.previous_response_id)
        new = {
            f"input[{index}]": history.resolve(f"input[{index}]", item) for index, item in enumerate(given)
        }
        items = [*(("previous_response_id", item) for item in earlier), *new.items()]
        toolbox = Toolbox(_tools(body, items))
        job = _job(body, names, items, toolbox)
        keep = _keeper(store, call.tenant, body, [*new.values()]) if body.store else lambda _: None
        shown = echo | {"tools": Raw(encode(toolbox.kept))}
        notes = [*left_out_tools(toolbox.left_out), *_notes(body)]
        return generate(call, job, ResponseWriter(call.model_name, body, shown, toolbox.callees, notes, keep))

    if body.previous_response_id is None and all(item.kind != "item_reference" for item in given):
        return start()
    # A short body can name a long history. So that is read in the background, and doesn't wait in a queue.
    return Task(lambda: start().run(), is_quick=False, deadline_seconds=body.deadline_seconds)


def _tools(body: ResponsesBody, items: Sequence[tuple[str, Item]]) -> Iterator[tuple[str, Tool]]:
    added = ((f"{field}.tools", item.tools) for field, item in items if item.kind == "additional_tools")
    for field, tools in (("tools", body.tools), *added):
        yield from ((f"{field}[{index}]", tool) for index, tool in enumerate(tools or ()))


def _job(
    body: ResponsesBody, names: dict[str, str], items: Sequence[tuple[str, Item]], toolbox: Toolbox
) -> GenerationJob:
    effort = body.reasoning and body.reasoning.effort
    chat = Conversation(
        messages(body.instructions, items),
        functions=[] if body.tool_choice == "none" else toolbox.functions,
        template_variables=(effort_variables(effort) if effort else {}) | body.chat_template_kwargs,
    )
    policy = toolbox.policy(body)
    wants_logprobs = "message.output_text.logprobs" in body.include or body.top_logprobs != 0
    if wants_logprobs and policy:
        raise RequestError("include", "logprobs can't be combined with tools here: use /chat/completions")
    names = {**names, "prompt": "input", "messages": "input", "logprobs": "top_logprobs"}
    names |= body.ask_for_format("text.format", body.text.format if body.text else None)
    if body.max_output_tokens is not None:
        names["max_tokens"], body.max_tokens = "max_output_tokens", body.max_output_tokens
    job = blocks_job(body, chat, names, logprobs=body.top_logprobs if wants_logprobs else None)
    return replace(job, tools=policy)


def _notes(body: ResponsesBody) -> Iterator[str]:
    if body.text and body.text.verbosity not in (None, "medium"):
        yield "text.verbosity: this server has no such control"
    if body.truncation == "auto" or body.context_management:
        field = "context_management" if body.context_management else "truncation"
        yield f"{field}: this server edits no history, and refuses one that doesn't fit"


def _keeper(
    store: ResponseStore, tenant: str, body: ResponsesBody, items: Sequence[Item]
) -> Callable[[JsonObject], None]:
    previous_id, given = body.previous_response_id, encode(items)

    def keep(response: JsonObject) -> None:
        output = [encode(item) for item in response["output"]]
        store.put(tenant, response["id"], StoredResponse(previous_id, given, output, encode(response)))

    return keep


def _retrieve_or_delete(store: ResponseStore, call: Call) -> HttpReply:
    response_id, deletes = call.request.path.rstrip("/").rpartition("/")[2], call.request.method == "DELETE"
    if (entry := (store.pop if deletes else store.get)(call.tenant, response_id)) is None:
        raise ApiError(404, f"the response {response_id[:100]!r} was not found: {WHY_GONE}")
    if deletes:
        return HttpReply.whole({"id": response_id, "object": "response", "deleted": True})
    return HttpReply.whole(Raw(entry.response))
