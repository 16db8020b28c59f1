"""The /messages and /messages/count_tokens endpoints."""

import json
from dataclasses import replace

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.anthropic.errors import write_error
from radixserve.handler.api.anthropic.messages import messages
from radixserve.handler.api.anthropic.schema import MessagesBody, OutputConfig, Tool, ToolChoice
from radixserve.handler.api.anthropic.writer import MessageWriter
from radixserve.handler.api.blocks.body import blocks_job, parse_blocks_body
from radixserve.handler.api.blocks.writer import left_out_tools
from radixserve.handler.api.core.body import read_fields
from radixserve.handler.api.core.conversation import Conversation, effort_variables
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.jobs import generate
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Route, Task
from radixserve.handler.api.core.tokens import chat_tokens
from radixserve.handler.api.core.tools import Function, ToolPolicy, choose_tools
from radixserve.handler.api.core.transport import HttpReply

_OWN_TOOLS = (None, "custom")
_AUTO = ToolChoice("auto")


def anthropic_routes() -> dict[str, Route]:
    return {
        "messages": Route("generation", _create, write_error, "chat"),
        "messages/count_tokens": Route("action", _count_tokens, write_error),
    }


def _create(call: Call) -> Task:
    body, names = parse_blocks_body(read_fields(call.request.body), MessagesBody)
    if body.container:
        raise RequestError("container", "is not supported by this server, which runs no code")
    names |= body.ask_for_format("output_config.format", (body.output_config or OutputConfig()).format)
    names |= body.ask_for_format("output_format", body.output_format)
    if body.thinking and body.thinking.budget_tokens is not None:
        body.thinking_token_budget = body.thinking.budget_tokens
    chat = _conversation(body)
    job = blocks_job(body, chat, {**names, "prompt": "messages"})
    job = replace(job, tools=_tool_policy(body.tool_choice or _AUTO, chat))
    call = call.for_model(body.model)
    return generate(call, job, MessageWriter(call, body, _notes(body)))


def _count_tokens(call: Call) -> Task:
    body, _ = parse_blocks_body(read_fields(call.request.body), MessagesBody)
    if body.truncate_prompt_tokens is not None:
        raise RequestError("truncate_prompt_tokens", "is not supported here: the whole prompt is counted")
    return chat_tokens(
        call, _conversation(body), body.cache_salt, lambda ids: HttpReply.whole({"input_tokens": len(ids)})
    )


def _conversation(body: MessagesBody) -> Conversation:
    if body.thread:  # at this code, Anthropic's SDK goes on without one
        message = "thread: is not supported by this server: send the whole conversation"
        raise ApiError(400, message, "thread", "thread_unsupported_request")
    history = messages(body)
    is_prefilled = body.messages[-1].role == "assistant"
    if is_prefilled and history[-1].calls:
        raise RequestError("messages", "the last has a tool_use block, so a tool_result must follow it")
    shows_tools = (body.tool_choice or _AUTO).type != "none"
    return Conversation(
        history,
        functions=[_function(tool) for tool in body.tools if shows_tools and tool.type in _OWN_TOOLS],
        template_variables=_thinking_variables(body) | body.chat_template_kwargs,
        continues_final_message=is_prefilled,
    )


def _thinking_variables(body: MessagesBody) -> JsonObject:
    effort = (body.output_config or OutputConfig()).effort
    variables = effort_variables(effort) if effort else {}
    return variables | ({"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {})


def _function(tool: Tool) -> Function:
    description = tool.description
    if tool.input_examples:
        examples = (json.dumps(example, ensure_ascii=False) for example in tool.input_examples)
        description = "\n".join([description or "", "Examples of its input:", *examples]).lstrip()
    return Function(tool.name, description, tool.input_schema, tool.strict)


def _tool_policy(choice: ToolChoice, chat: Conversation) -> ToolPolicy | None:
    if choice.type == "tool" and choice.name is None:
        raise RequestError("tool_choice.name", "is required")
    return choose_tools(
        chat.functions,
        names=[choice.name] if choice.type == "tool" and choice.name is not None else None,
        is_forced=choice.type in ("any", "tool"),
        allows_several=choice.type != "tool" and not choice.disable_parallel_tool_use,
    )


def _notes(body: MessagesBody) -> list[str]:
    kinds = [tool.type for tool in body.tools if tool.type and tool.type not in _OWN_TOOLS]
    notes = left_out_tools([*kinds, "mcp_servers"] if body.mcp_servers else kinds)
    if body.context_management:
        notes.append("context_management: this server edits no history")
    return notes
