import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetfarm.config import Config, load_config, parse_config
from jetfarm.config.lines import key_lines
from jetfarm.errors import BadInput
from jetfarm.protocol.money import Price

ROOT = Path(__file__).resolve().parents[1]
SECRET = "sk-live-0123456789abcdefghijklmnop"
PROVIDER = '[models."a/b.1".providers.p]\nurl = "http://127.0.0.1:1/v1"\n'
KEY = 'models."a/b.1".providers.p'


def load(text):
    return parse_config(Path("farm.toml"), text if isinstance(text, bytes) else text.encode())


def refusal(text):
    with pytest.raises(BadInput) as caught:
        load(text)
    return str(caught.value)


def test_prices_are_exact_whether_typed_as_numbers_or_text():
    config = load('[models."a/b"]\ninput_price = 0.1\noutput_price = "0.000000003"\n')
    assert config.models["a/b"].price == Price(10**8, 10**8, 3)


def test_a_good_file_reads_as_msgspec_would_read_it():
    path = ROOT / "examples/fleet.toml"
    assert load_config(path) == msgspec.convert(tomllib.loads(path.read_text()), Config)


def test_the_manual_has_every_key_and_its_examples_load():
    manual = (ROOT / "docs/configuration.md").read_text()
    for example in re.findall(r"```toml\n(.*?)```", manual + (ROOT / "docs/dispatch.md").read_text(), re.DOTALL):
        load(example)
    sections = msgspec.json.schema(Config)["$defs"].values()
    assert [key for each in sections for key in each["properties"] if not re.search(rf"\b{key}\b", manual)] == []


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        # Syntax
        ("\n\nprefix = ", 3, "not valid TOML at prefix"),
        ("[models.m]\nengine = vllm\nworkers = 1", 2, "at models.m.engine. Invalid value. Text needs quotes."),
        ('[models.m]\nsource = """a\n\nb', 2, "at models.m.source. Unterminated"),
        ('[models.m]\nsource = "a\nworkers = 1', 2, "at models.m.source"),
        ('[aliases.a]\nfallback = [\n"a"\n"b"]', 4, "at aliases.a.fallback"),
        ("[worker]\nslots = 1\nthreads = 1\nslots = 2\n", 4, "slots. Cannot overwrite a value. Set each key once."),
        ("[worker]\n[dispatcher]\n[worker]\n", 3, "worker"),
        ("\n[models.org/name]\n", 2, "needs quotes"),
        (b'\n\nprefix = "caf\xe9"', 3, "not UTF-8"),
        # Unknown keys
        ("\n[workers]", 2, "workers is not a setting. Did you mean `worker`?"),
        (PROVIDER + "concurency = 3", 3, f"{KEY}.concurency is not a setting. Did you mean `concurrency`?"),
        ("[tenants.a]\nzzz = 1", 2, "There are: weight, local_only,"),
        ('[tenants.a]\nbudget_period = "day"', 2, "limits nothing without a `budget`"),
        ("[models.Qwen2.5-7B]\nworkers = 1", 1, 'as in models."Qwen2.5-7B"'),
        ("[aliases.a]\nsplit = { v1.5 = 1 }", 2, "A name with a dot needs quotes"),
        ("[models.m.providers.p]\n\nmodel = 'x'", 1, "models.m.providers.p.url is missing"),
        # Types and ranges
        ("[worker]\r\n# slots = 1\r\nslots = 0\r\n", 3, "worker.slots must be a whole number from 1 to 4,096."),
        ("\ufeff[worker]\nslots = true", 2, "whole number"),
        ("[worker]\nthreads = 1.5", 2, "whole number from 1 to 1,024"),
        ("[tenants.a]\nweight = nan", 2, "tenants.a.weight must be a number from 0.001 to 1,000,000."),
        ("[tenants.a]\nlocal_only = 1", 2, "true or false"),
        ("\n[[models]]\n", 2, "models must be a table"),
        ("[models.m]\ninput_price = -1", 2, "input_price"),
        ("[models.m]\noutput_cost = 1e-10", 2, "nine decimals"),
        ("[models.m]\noutput_price = 'sNaN'", 2, "an amount"),
        ("[models.a]\nengine = 'vllm'\n[models.'b.\"c']\nengine = 'x'", 4, 'models."b.\\"c".engine must be one of'),
        ('[models]\na = {}\n"\\u00e9" = { providers = { p = { url = 1 } } }', 3, 'models."é".providers.p.url must'),
        ("dispatcher.batch_wait_ms = 1.5\ndispatcher . wait_limit_s.bulk = -1", 2, "dispatcher.wait_limit_s.bulk"),
        (PROVIDER + 'kinds = [\n"chat", # ]\n\n"embeddings",\n]', 6, f"{KEY}.kinds[1] must be one of"),
        ("[models.m]\nsource = '''\nworkers = 1\n[x]''''\nworkers = -1", 5, "models.m.workers"),
        ("[models.m]\nengine_args = {a = [[1], {b = 1979-05-27 07:32:00}]}\ndevice = 'gpu'", 3, "cuda:N"),
        # Cross-checks
        ('\nprefix = "a.b"', 2, "prefix cannot be used"),
        (f"\n[tenants.{'t' * 65}]", 2, "the limit is 64"),
        (f"\n[models.{'m' * 257}]", 2, "the limit is 256"),
        ('\n[aliases."a\\u001b"]\nfallback = ["m"]', 2, 'aliases."a\\u001b" cannot be used'),
        ('[models.m]\n[models.m.providers.""]\nurl = "http://127.0.0.1:1"', 2, "The provider is empty"),
        ("\n[aliases.a]", 2, "needs a `split` or a `fallback`"),
        ("[aliases.a]\nsplit = { x = 0, y = 0 }", 2, "aliases.a.split needs a weight above 0"),
        ("[aliases.a.split]\nx = 1\nb = 1\n[aliases.b]\nfallback = ['x']", 3, "names the alias 'b'"),
        ("[aliases.a]\nfallback = ['x',\n'']", 3, "aliases.a.fallback[1]"),
        (PROVIDER + '[aliases."a/b.1"]\nsplit = { x = 1 }', 1, "would get no jobs"),
        (PROVIDER + "features = ['seed',\n'sed']", 4, f"{KEY}.features[1] must be one of"),
        (PROVIDER + "features = ['truncate']", 3, f"{KEY}.features[0] must be one of"),
        (PROVIDER + "kinds = []", 3, "would serve nothing"),
        ("[models.m.providers.p]\nurl = '127.0.0.1:1/v1'", 2, "must be an http"),
        ("[models.m.providers.p]\nurl = 'http://127.0.0.1:port/v1'", 2, "must be an http"),
        ("[models.m.providers.p]\nurl = 'http://127.0.0.1:1/v1/chat/completions'", 2, "must end at"),
        (PROVIDER + "key = 'x'", 3, "`key_env`"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(text, line, words):
    message = refusal(text)
    assert message.startswith(f"farm.toml, line {line}: ")
    assert words in message


@pytest.mark.parametrize(
    "text",
    [
        PROVIDER + f"api_key = '{SECRET}'",
        PROVIDER + f"key = {SECRET}",
        PROVIDER + f"key = '{SECRET}",
        PROVIDER + f"key_env = '{SECRET}'",
        PROVIDER + f"key_env = '{SECRET.replace('-', '_')}'",
        PROVIDER + f"dialect = '{SECRET}'",
        PROVIDER + SECRET,
        PROVIDER + f"{SECRET}==",
        f"[models.m.providers.p]\nurl = 'http://me:{SECRET}@127.0.0.1:port/v1'",
        f"[models.m.providers.p]\nurl = '127.0.0.1:1/v1?key={SECRET}'",
        f"[nats]\npassword = ['{SECRET}']",
    ],
)
def test_no_refusal_quotes_a_secret(text):
    assert "0123456789" not in refusal(text)


def test_an_alias_may_have_a_models_name_and_list_it():
    config = load("[aliases.m]\nsplit = { m = 9, n = 1 }\n[aliases.o]\nfallback = ['n']")
    assert [config.targets(name) for name in "mon"] == [["m", "n"], ["o", "n"], ["n"]]


def test_a_file_that_is_missing_or_huge_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"farm\.toml: No such file"):
        load_config(tmp_path / "farm.toml")
    (tmp_path / "farm.toml").write_text("#" * 5_000_000)
    with pytest.raises(BadInput, match="up to 4 MiB"):
        load_config(tmp_path / "farm.toml")


PIECES = ["[", "]", "{", "}", "=", ",", ".", "\n", " ", "#", '"', "'", '"""', "\\", "1", "models", "m", "split", "a = "]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_loads_or_is_refused_with_a_line(text):
    try:
        load(text)
    except BadInput as error:
        line = int(re.match(r"farm\.toml, line (\d+): ", str(error))[1])
        assert 1 <= line <= text.count("\n") + 1


def test_every_key_of_a_large_file_is_found_on_a_line_that_holds_it():
    def keys(value, key=()):
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return [found for name, item in items for found in ((*key, name), *keys(item, (*key, name)))]

    text = (ROOT / "examples/fleet.toml").read_text()
    lines = key_lines(text)
    assert set(lines) == set(keys(tomllib.loads(text)))
    assert all(key[-1] in text.split("\n")[line - 1] for key, line in lines.items() if isinstance(key[-1], str))
