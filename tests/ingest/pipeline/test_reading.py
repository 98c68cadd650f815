import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.pipeline.conditions import Condition
from tests.ingest.pipeline.piped import step

# Seven lines, with all that could be taken for a table or for the end of a value.
FIRST = """# [steps.b] "
[steps.a]
kind = 'generate'
model = "m\\"]"
prompt = '''
[steps.b] # {text}
kind = 1'''"""


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (step("b", prompt="{b.output}"), "line 11, step 'b': The steps make a cycle.*: b -> b"),
        (step("b", when="{c.output} == 1") + step("c", prompt="{b.output}"), r"line 13, step 'b'.*b -> c -> b"),
        (step("b", prompt="{aa.output}"), "line 11, step 'b': No step is named 'aa'.*Did you mean 'a'"),
        (
            step("b", prompt="{a.outptu}"),
            "line 11, step 'b': The step 'a' has no output 'outptu'. Did you mean 'output'",
        ),
        (step("b", prompt="{a}"), "line 11, step 'b': 'a' is a step, and no column.*a.output"),
        (step("b", when="{a.confidence} < 1"), "line 13, step 'b'.*Give it `confidence = true`"),
        (step("b").replace('"{text}"', '"""\nSay\n{txet}"""'), "line 13, step 'b'.*no row has the column 'txet'"),
        (
            step("b", max_token=3),
            "line 13, step 'b': A generate step has no key 'max_token'. Did you mean 'max_tokens'",
        ),
        (step("b", max_tokens=0), "line 12, step 'b': `max_tokens` is wrong: Expected `int` >= 1"),
        (step("b", "rank"), "line 9, step 'b': The kind 'rank' is unknown. Did you mean 'rerank'"),
        (step("b", "rerank"), "line 8, step 'b': A rerank step needs `documents_column`"),
        (step("b", "score"), "line 8, step 'b': A score step needs either"),
        (step("b", "score", choices=["x"], system="s"), "line 8, step 'b': `system` goes with `chat`"),
        (step("b", "rerank", documents_column="a.prompt_tokens"), "line 12, step 'b'.*is no list of texts"),
        (step("b", "first", of=["a.output", "a.prompt_tokens"]), "line 10, step 'b'.*both integer and text"),
        (step("b", "embed", when="1 < 2"), "line 12, step 'b': '1 < 2' is no condition"),
        (step("b", "embed") + step("c", when="{b.embedding} > 0"), "line 17, step 'c': 'b.embedding' is a list"),
        (step("b", system="Use {a.output}"), "line 13, step 'b': `system` is the same text.*Put {a.output} in"),
        (step("b", system="Use {text}"), "line 13, step 'b': `system` is the same text.*Put {text} in"),
        (step("b", prompt="the same"), "line 11, step 'b': The prompt names no column"),
        (step("b", schema="absent.json"), "line 8, step 'b': Cannot read the schema"),
        (step("b") + "schema.properties.x.const = 2024-01-01", "line 8, step 'b': `schema`"),
        (step("b", model=""), "line 8, step 'b': The model is empty"),
        (step("A"), "line 8: 'A' is no step"),
        ("[[step]]", "line 8: the key 'step' is unknown"),
        ("[steps]\nb = {kind = 'first', of = []}", "line 9, step 'b': `of` is wrong"),
        ("what", "is not valid TOML.*line 8"),
        ("".join(step(f"s{number}") for number in range(32)), "1 to 32 steps"),
    ],
    ids=lambda each: each[-25:],
)
async def test_a_mistake_is_refused_with_its_line_before_a_farm_is_needed(piped, second, message):
    piped.write(["a"])
    piped.steps(FIRST, second + "\n")
    with pytest.raises(BadInput, match=f"steps.toml.*{message}"):
        await piped(None)


@pytest.mark.parametrize(
    ("text", "value", "holds"),
    [
        ("{x} < 0.8", 0.75, True),
        ("{x}<0.8", 0.8, False),
        ("{x} >= 9", "10", True),
        ("{x} == 12345678901234567891", "12345678901234567890", False),
        ('{x} == "yes"', " yes\n", True),
        ('{x} == "7"', "007", False),
        ('{x} < "2024-03-01"', "2024-02-29", True),
        ("{x} == true", "TRUE", True),
        ("{x} != false", False, False),
        ('{x} in ["a", "b"]', "b", True),
        ("{x} not in [1, 2]", 3, True),
        ("{x} > {ten}", "9", False),
        ("{x} != {ten}", "ten", True),
        ("{x} < 1", None, False),
        ("{x} != 1", None, False),
        ("{x} == null", "", True),
        ("{x} == null", 0, False),
        ("{x} != null", 0, True),
        ("{x} == {none}", None, False),
    ],
)
def test_conditions(text, value, holds):
    assert Condition(text).holds({"x": value, "ten": "10", "none": None}) is holds


@pytest.mark.parametrize("text", ["{x}", "{x} = 1", "{x} == yes", "{x} < 1 and {y} < 2", "{x} == 1, 2", "{x} < null"])
def test_anything_else_is_no_condition(text):
    with pytest.raises(BadInput):
        Condition(text)


def test_a_text_where_a_number_is_needed_is_an_error_and_not_false():
    with pytest.raises(BadInput, match="needs a number in 'x', which holds 'many'"):
        Condition("{x} > 1").holds({"x": "many"})
