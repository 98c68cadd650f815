"""Messages and tools as the text of a prompt, through the model's chat template."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import ChatBody, Message
from jetfarm.protocol.tools import NO_PARAMETERS, EarlierCall, Function, FunctionCall
from jetfarm.workers.engines.call_formats import MARKERS, NATIVE, OWN, THINKING, CallFormat, CallSyntax

_TOOLS = """You can call these functions:
<tools>{functions}</tools>

To call one or more of them, answer in exactly this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>

Each result will come back between <tool_response> and </tool_response>. If you need no function, or have the \
results that you need, answer in plain words."""

_PROBE_FUNCTION = Function("probe", "Sounds the depth.", '{"type":"object","properties":{"at":{"type":"integer"}}}')
_PROBE = (
    Message("user", "How deep?"),
    Message("assistant", tool_calls=[EarlierCall("a", "function", FunctionCall("probe", '{"at": 1}'))]),
    Message("tool", "Five fathoms", tool_call_id="a"),
)


class ChatTemplate:
    """Wraps one of transformers' tokenizers."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def render_body(self, body: ChatBody) -> str:
        """Under a `tool_choice` of none the model is not shown the tools, lest it write a call as text."""
        functions = [tool.function for tool in body.tools or ()] if body.callable_functions else []
        wanted = body.response_format and body.response_format.json_schema
        note = f"Answer in JSON. {wanted.description}" if wanted and wanted.description else ""
        return self.render(body.messages, functions=functions, note=note)

    def render(
        self, chat: Sequence[Message], to_answer: bool = True, functions: Sequence[Function] = (), note: str = ""
    ) -> str:
        """`note` joins the system message."""
        form = OWN
        if functions or any(message.tool_calls or message.role == "tool" for message in chat):
            form = self.syntax.format
        if form is OWN:
            chat = _in_plain_messages(chat)
            if functions:
                listed = json.dumps(list(map(_tool, functions)), ensure_ascii=False)
                note, functions = f"{_TOOLS.format(functions=listed)}\n\n{note}".rstrip(), ()
        if note:
            with contextlib.suppress(InvalidJob):  # some templates have no system role
                return self._apply(_with_system_note(chat, note), to_answer, functions, form)
            chat = [Message(chat[0].role, f"{note}\n\n{chat[0].said}", chat[0].name), *chat[1:]]
        return self._apply(chat, to_answer, functions, form)

    @cached_property
    def syntax(self) -> CallSyntax:
        """Told by what the template makes of a call, since its source can spell the same thing in many ways."""
        added = self._tokenizer.backend_tokenizer.get_added_tokens_decoder()
        tokens = {each.content: token for token, each in added.items() if each.content in MARKERS + THINKING}
        for form in NATIVE:
            call = ("" if form.bare else form.marker) + form.lead + form.head("probe") + '{"at": 1}'
            with contextlib.suppress(InvalidJob):
                text = self._apply(_PROBE, True, [_PROBE_FUNCTION], form)
                shown = all(part in text for part in (call, "Sounds the depth.", "Five fathoms"))
                if shown and (form.marker in tokens or not form.bare):
                    return CallSyntax(form, tokens)
        return CallSyntax(OWN, tokens)

    def _apply(self, chat: Sequence[Message], to_answer: bool, functions: Sequence[Function], form: CallFormat) -> str:
        template = self._tokenizer.chat_template
        if not template:
            raise InvalidJob("The model has no chat template. Send a plain prompt, or use an instruction-tuned model.")
        messages = [_message(each, form) for each in chat]
        for message in messages:
            if message["role"] == "developer" and "developer" not in str(template):
                message["role"] = "system"
        tools = list(map(_tool, functions)) or None
        try:
            render = self._tokenizer.apply_chat_template
            return str(render(messages, tools=tools, tokenize=False, add_generation_prompt=to_answer))
        except Exception as error:  # a template is the model author's program, and may raise anything
            raise InvalidJob(f"The model's chat template refused the messages: {error}"[: limits.ERROR_CHARS]) from None


def _tool(function: Function) -> dict[str, object]:
    parameters = json.loads(function.parameters or NO_PARAMETERS)
    described = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _message(message: Message, form: CallFormat) -> dict[str, object]:
    fields: dict[str, object] = {"role": message.role, "content": message.said}
    if message.name:
        fields["name"] = message.name
    if message.tool_call_id:
        fields["tool_call_id"] = _id(message.tool_call_id, form)
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": _id(call.id, form), "type": "function", "function": _call(call.function)}
            for call in message.tool_calls
        ]
    return fields


def _call(call: FunctionCall) -> dict[str, object]:
    """Templates expect an object. Arguments that were cut off stay as text."""
    try:
        return {"name": call.name, "arguments": json.loads(call.arguments or "{}")}
    except (ValueError, RecursionError):
        return {"name": call.name, "arguments": call.arguments}


def _id(given: str, form: CallFormat) -> str:
    return hashlib.sha256(ascii(given).encode()).hexdigest()[: form.id_chars] if form.id_chars else given


def _in_plain_messages(chat: Sequence[Message]) -> list[Message]:
    """Calls as the assistant's words, and each run of results as one message of the user's."""
    plain: list[Message] = []
    results: list[str] = []
    for message, following in zip(chat, [*chat[1:], None], strict=False):
        if message.role == "tool":
            results.append(f"<tool_response>\n{message.said}\n</tool_response>")
            if following is None or following.role != "tool":
                plain.append(Message("user", "\n".join(results)))
                results = []
        elif message.tool_calls:
            calls = OWN.spelled([(call.function.name, call.function.arguments or "{}") for call in message.tool_calls])
            plain.append(Message("assistant", f"{message.said}\n{calls}".lstrip(), message.name))
        else:
            plain.append(message)
    return plain


def _with_system_note(chat: Sequence[Message], note: str) -> list[Message]:
    first = chat[0]
    if first.role in ("system", "developer"):
        return [Message(first.role, f"{first.said}\n\n{note}", first.name), *chat[1:]]
    return [Message("system", note), *chat]
