"""Tools in each kind of chat template: the prompt, what its grammar allows, and the calls read from an answer."""

import copy
import json

import llguidance
import llguidance.hf
import pytest
from tokenizers import AddedToken

from jetfarm.errors import InvalidJob
from jetfarm.protocol.bodies import parse_body
from jetfarm.protocol.transcript import Transcript
from jetfarm.workers.engines import call_formats
from jetfarm.workers.engines.choices import ChoiceWriter
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.prompts import Bounds, PromptBuilder
from tests.workers.engines.tiny import CHAT_TEMPLATE, tiny_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells the weather.", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
ASKED = [{"role": "user", "content": "How is it?"}]
# Braces, quotes and a marker inside a string must not end a call.
CALLS = [("weather", json.dumps({"city": 'Å "}" \\ {\n<tool_cal'}, ensure_ascii=False)), ("time", "{}")]


def template(call):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}<|start|>{{ message.role }}\n"
        "{{ message.content }}{% for each in message.tool_calls or [] %}"
        + call.replace("NAME", "{{ each.function.name }}").replace("ARGS", "{{ each.function.arguments | tojson }}")
        + "{% endfor %}<|end|>\n{% endfor %}<|start|>assistant\n"
    )


_CALL = '{"name": "NAME", "arguments": ARGS}'
KINDS = {
    "plain": (call_formats.OWN, CHAT_TEMPLATE, []),
    "hermes": (call_formats.HERMES, template(f"<tool_call>\n{_CALL}\n</tool_call>"), ["<tool_call>", "</tool_call>"]),
    "mistral": (call_formats.MISTRAL, template(f"[TOOL_CALLS][{_CALL}]"), [AddedToken("[TOOL_CALLS]", special=True)]),
    "llama": (
        call_formats.LLAMA,
        template(_CALL.replace("arguments", "parameters")),
        [AddedToken("<|python_tag|>", special=True)],
    ),
}


class Model:
    def __init__(self, kind):
        self.format, chat_template, added = KINDS[kind]
        self.tokenizer = tiny_tokenizer()
        self.tokenizer.chat_template = chat_template
        self.tokenizer.add_tokens(added)
        self.trie = llguidance.hf.from_tokenizer(self.tokenizer)
        self.builder = PromptBuilder(self.tokenizer, Bounds(len(self.tokenizer), 4096, "it"))
        self.vocabulary = Vocabulary(self.tokenizer.backend_tokenizer)
        self.calls = CALLS if self.format.between else CALLS[:1]

    def prompt(self, **fields):
        body = parse_body("chat", {"messages": ASKED, "tools": TOOLS} | fields)
        return body, self.builder.generation("t", body)

    def tokens(self, answer):
        return [*self.tokenizer.encode(answer), self.tokenizer.eos_token_id]

    def allows(self, answer, **fields):
        matcher = llguidance.LLMatcher(self.trie, self.prompt(**fields)[1].grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(self.tokens(answer)[:-1]) and matcher.is_accepting()

    def writer(self, index=0, **fields):
        body, prompt = self.prompt(**fields)
        ends = {self.tokenizer.eos_token_id}
        return ChoiceWriter(index, body, prompt.max_tokens, self.vocabulary, ends, prompt.calls)

    def read(self, answer, **fields):
        return write(self.writer(**fields), self.tokens(answer), Transcript()).choices()[0]


def write(writer, tokens, transcript):
    for token in tokens:
        if not writer.finish_reason:
            writer.append(token)
            transcript.add([writer.take_chunk()])
    return transcript


def called(choice):
    return [(call.name, call.arguments) for call in choice.tool_calls]


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return Model(request.param)


def test_the_model_is_shown_its_tools_its_earlier_calls_and_their_results(model):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Sleet"}
    messages = [*ASKED, {"role": "assistant", "tool_calls": [call]}, result]
    _, prompt = model.prompt(messages=messages)
    text = model.tokenizer.decode(prompt.tokens)
    assert prompt.calls.syntax.format is model.format
    places = [text.index(part) for part in ("Tells the weather.", model.format.head("weather") + '{"city"', "Sleet")]
    assert places == sorted(places)

    _, prompt = model.prompt(messages=messages, tool_choice="none")
    text = model.tokenizer.decode(prompt.tokens)
    assert (prompt.grammar, prompt.calls, "Tells the weather." in text, "Sleet" in text) == (None, None, False, True)


def test_the_grammar_keeps_tool_choice_and_each_functions_parameters(model):
    weather, time, both = (model.format.spelled(calls) for calls in (CALLS[:1], CALLS[1:], CALLS))
    named = {"tool_choice": {"type": "function", "function": {"name": "time"}}}
    answers = ["It is fine.", weather, time, both]
    several = model.format.between is not None
    assert [model.allows(each) for each in answers] == [True, True, True, several]
    assert [model.allows(each, parallel_tool_calls=False) for each in answers] == [True, True, True, False]
    assert [model.allows(each, tool_choice="required") for each in answers] == [False, True, True, several]
    assert [model.allows(each, **named) for each in answers] == [False, False, True, False]
    for wrong in [("rain", "{}"), ("weather", "{}"), ("weather", '{"city": 1}'), ("time", '{"zone": "Z"}')]:
        assert not model.allows(model.format.spelled([wrong]))


def test_beside_a_response_format_an_answer_is_either_json_or_calls(model):
    asked = {"response_format": {"type": "json_object"}}
    calls = model.format.marker * model.format.bare + model.format.spelled(CALLS[:1])
    assert [model.allows(each, **asked) for each in ("It is fine.", '{"name": "x"}', calls)] == [False, True, True]
    assert model.read('{"name": "x"}', **asked).text == '{"name": "x"}'
    assert called(model.read(calls, **asked)) == CALLS[:1]


def test_calls_are_parted_from_text_and_no_stop_string_cuts_one(model):
    said = "" if model.format.bare else "Let me see."
    choice = model.read(f"{said}\n".lstrip() + model.format.spelled(model.calls), stop=["city", "}"])
    assert (choice.text, called(choice), choice.finish_reason) == (said, model.calls, "tool_calls")
    for text in ("It is < 3 {or} so. <tool ", "[TOOL\n"):
        choice = model.read(text)
        assert (choice.text, choice.tool_calls, choice.finish_reason) == (text, [], "stop")


def test_a_call_that_is_cut_off_ends_for_its_length(model):
    answer = model.format.spelled(CALLS[:1])
    choice = model.read(answer, max_tokens=len(model.tokenizer.encode(answer[: answer.index("Å")])))
    assert (choice.text, called(choice), choice.finish_reason) == ("", [("weather", '{"city": "')], "length")


def test_ids_differ_between_calls_choices_and_turns(model):
    answer, later = model.format.spelled(model.calls), {"messages": ASKED * 3}
    ids = [call.id for fields in ({}, {"index": 1}, later) for call in model.read(answer, **fields).tool_calls]
    assert len(set(ids)) == 3 * len(model.calls)


def test_another_worker_goes_on_from_any_token_to_the_same_calls_and_ids(model):
    answer = ("" if model.format.bare else "So. ") + model.format.spelled(model.calls)
    tokens, whole, fresh = model.tokens(answer), model.read(answer), model.writer()
    first, logged = fresh.twin(), Transcript()
    for count, token in enumerate(tokens[:-1], 1):
        write(first, [token], logged)
        second = fresh.twin()
        assert second.replay(logged.choices()[0])
        assert write(second, tokens[count:], copy.deepcopy(logged)).choices() == [whole]
    [foreign] = logged.choices()
    foreign.tool_calls.reverse()
    foreign.tool_calls.append(foreign.tool_calls[0])
    assert not fresh.twin().replay(foreign)


def test_only_a_strict_function_is_refused_for_a_keyword_that_no_grammar_can_keep():
    model = Model("plain")
    tags = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}

    def tools(**function):
        return [{"type": "function", "function": {"name": "tag", "parameters": tags} | function}]

    assert model.allows(model.format.spelled([("tag", '{"tags": [1]}')]), tools=tools())
    assert "uniqueItems" in llguidance.LLMatcher.validate_grammar(model.prompt(tools=tools(strict=True))[1].grammar)
    with pytest.raises(InvalidJob, match="`parameters` of tag"):
        model.prompt(tools=tools(parameters={"type": "array"}))


def test_a_function_that_is_not_strict_loses_only_its_patterns_that_look_around():
    model = Model("plain")
    fields = {"price": {"type": "string", "pattern": r'^(?!^[-+."]*$)\d*$'}, "pattern": {"pattern": "^a+$"}}
    tools = [{"type": "function", "function": {"name": "buy", "parameters": {"properties": fields}}}]
    for arguments, allowed in [('{"price": "12", "pattern": "a"}', True), ('{"price": "12", "pattern": "b"}', False)]:
        assert model.allows(model.format.spelled([("buy", arguments)]), tools=tools) == allowed
