"""From flags and a config to the workers that run, and to each one's engine."""

from pathlib import Path

import pytest

from jetfarm.cli import extras, recipes
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.lineup import launches, line_up
from jetfarm.cli.placement import Gpu
from jetfarm.config import Config, ModelSettings, load_config, parse_config
from jetfarm.errors import BadInput, JetfarmError
from jetfarm.protocol.fleet import Origin
from jetfarm.protocol.money import Price

URL = "http://127.0.0.1:1/v1"
CONFIG = parse_config(
    Path("farm.toml"),
    f"""
    [models.plain]
    input_price = 1
    [models.off]
    workers = 0
    [models.hosted]
    input_price = 1
    providers.far = {{ url = "{URL}", output_cost = 2 }}
    [models.both]
    engine = "vllm"
    source = "org/both"
    dtype = "float16"
    input_cost = 1
    engine_args = {{ max-model-len = 64, seed = 1 }}
    providers.far = {{ url = "{URL}" }}
    providers.own = {{ url = "{URL}", outside = false }}
    [models.chat]
    input_price = 5
    [aliases.chat]
    split = {{ plain = 1, unlisted = 1 }}
    fallback = ["hosted", "off"]
    [models.any]
    input_price = 5
    [aliases.any]
    fallback = ["hosted"]
    [aliases."org/real"]
    fallback = ["hosted"]
    [aliases.nothing]
    split = {{ off = 1 }}
    """.encode(),
)


def gpus(count):
    return [Gpu(number, f"GPU-{number}") for number in range(count)]


def planned(names=None, workers=None, *, config=CONFIG, cards=0, local_only=False, **flags):
    lineup = line_up(config, names, EngineFlags(**flags), workers, local_only=local_only)
    return launches(lineup, config, workers, gpus(cards), 8)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (
            {},
            "plain on torch; both on vllm; unlisted on torch; org/real on torch; "
            "hosted through far; both through far; both through own",
        ),
        ({"workers": 0}, ""),
        ({"names": ["new"], "workers": 2}, "new on torch; new on torch"),
        ({"names": ["off"]}, "off on torch"),
        ({"names": ["chat"]}, "plain on torch; unlisted on torch; hosted through far"),
        ({"names": ["any"]}, "hosted through far"),
        ({"names": ["org/real"]}, "org/real on torch; hosted through far"),
        ({"names": ["hosted"], "engine": "vllm"}, "hosted on vllm; hosted through far"),
        ({"names": ["both"], "engine": "upstream"}, "both through far; both through own"),
        ({"provider": "own"}, "both through own"),
        ({"names": ["both"], "local_only": True}, "both on vllm; both through own"),
        ({"names": ["new"], "upstream_url": URL}, "new through 127.0.0.1:1"),
    ],
)
def test_a_farm_runs_the_models_and_providers_behind_the_names(asked, expected):
    assert "; ".join(map(str, planned(**asked))) == expected


def test_the_example_fleet_fills_four_gpus():
    config = load_config(Path(__file__).resolve().parents[2] / "examples/fleet.toml")
    assert [(str(each), each.env.get("CUDA_VISIBLE_DEVICES")) for each in planned(config=config, cards=4)] == [
        ("large-v1 on vllm, GPU 0+1", "GPU-0,GPU-1"),
        ("large-v2 on vllm, GPU 2", "GPU-2"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct on torch, GPU 3", "GPU-3"),
        ("large-v1 through overflow", None),
    ]


def test_a_vllm_worker_gets_the_cards_or_the_share_that_its_arguments_ask():
    wide = planned(["m"], cards=9, engine="vllm", engine_arg=["tensor-parallel-size=2", "pipeline_parallel_size=2"])
    assert [len(each.gpus) for each in wide] == [4, 4]
    narrow = planned(["m"], 2, cards=1, engine="vllm", engine_arg=["gpu_memory_utilization=0.4"])
    assert [each.turn for each in narrow] == [0, 1]


def test_a_pinned_worker_is_told_of_its_own_card_and_local_workers_share_the_cores():
    [pinned] = planned(["m"], cards=2, device="cuda:1")
    assert (pinned.env, pinned.arguments[-1]) == ({"CUDA_VISIBLE_DEVICES": "GPU-1"}, "--device=cuda")
    assert [each.arguments[-1] for each in planned(["chat"])] == ["--threads=4", "--threads=4", "--provider=far"]


def test_flags_override_the_config_and_arguments_are_json_or_text():
    pairs = ["max_model_len=128", "eager=true", 'rope={"factor": 2.0}', "name=a=b", "text=NaN", "empty="]
    recipe = recipes.recipe(CONFIG, "both", EngineFlags(dtype="auto", quantize="fp8", engine_arg=pairs))
    settings = recipe.settings
    assert (recipe.engine, settings.source, settings.dtype, settings.quantize) == ("vllm", "org/both", "auto", "fp8")
    assert settings.engine_args == {
        "max_model_len": 128,
        "seed": 1,
        "eager": True,
        "rope": {"factor": 2.0},
        "name": "a=b",
        "text": "NaN",
        "empty": "",
    }
    assert recipe.origin == Origin("", False, Price(10**9, 10**9, 0))


def test_the_torch_engine_gets_the_quantisation_and_the_draft_model(monkeypatch):
    monkeypatch.setattr("jetfarm.workers.engines.torch.engine.start_engine", lambda options: options)
    config = Config(models={"m": ModelSettings(quantize="int8", draft_model="small")})
    for flags, expected in (({}, ("int8", "small")), ({"quantize": "int4", "draft_model": "d"}, ("int4", "d"))):
        options = recipes.recipe(config, "m", EngineFlags(**flags)).load(config, None)
        assert (options.quantize, options.draft_model) == expected


def test_a_models_only_provider_is_implied():
    assert recipes.recipe(CONFIG, "hosted", EngineFlags()).origin == Origin("far", True, Price(0, 0, 2 * 10**9))
    assert recipes.recipe(CONFIG, "both", EngineFlags(provider="own")).origin == Origin("own", False)


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("m", {"quantize": "fp8"}, "no --quantize fp8. Pass int8 or int4"),
        ("m", {"engine_arg": ["a=1"]}, "torch engine cannot honour --engine-arg"),
        ("both", {"engine": "torch"}, "models.both.engine_args is beyond the torch engine"),
        ("m", {"engine": "vllm", "engine_arg": ["eager"]}, "KEY=VALUE"),
        ("m", {"engine": "upstream", "dtype": "float32"}, "cannot honour --dtype"),
        ("m", {"engine": "vllm", "provider": "p"}, "--provider is for --engine upstream"),
        ("m", {"engine": "upstream"}, "no provider for 'm'.*--upstream-url"),
        ("m", {"upstream_model": "x"}, "goes with --upstream-url"),
        ("m", {"upstream_url": URL, "provider": "p"}, "not both"),
        ("m", {"upstream_url": "http://me:pw@127.0.0.1:1/v1"}, "no login"),
        ("m", {"upstream_url": URL, "upstream_key_env": "sk-1"}, "not the key itself"),
        ("m", {"device": "gpu"}, "--device must be"),
        ("m", {"quantize": ""}, "--quantize is empty"),
        ("both", {"engine": "upstream"}, "several providers.*far, own"),
        ("both", {"provider": "fra"}, "no provider 'fra'.*far, own"),
        ("chat", {}, "is an alias.*plain, unlisted"),
    ],
)
def test_a_worker_refuses_by_name_what_it_cannot_honour(model, flags, words):
    with pytest.raises(BadInput, match=words):
        recipes.recipe(CONFIG, model, EngineFlags(**flags))


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"config": Config()}, "--model"),
        ({"workers": 0, "dtype": "float32"}, "nothing would honour --dtype"),
        ({"names": ["any"], "dtype": "float32"}, "nothing would honour --dtype"),
        ({"names": ["any"], "workers": 2}, "nothing would honour --workers"),
        ({"names": ["nothing"]}, "Nothing here would serve 'nothing'"),
        ({"names": ["hosted"], "local_only": True}, "Only outside providers"),
        ({"upstream_url": URL}, "serves one model"),
        ({"names": ["plain"], "engine": "upstream"}, "no provider for 'plain'"),
    ],
)
def test_a_farm_that_could_not_do_as_asked_is_refused(asked, words):
    with pytest.raises(BadInput, match=words):
        planned(**asked)


def test_each_engine_asks_for_its_own_extra(monkeypatch):
    monkeypatch.setattr(extras.importlib.util, "find_spec", lambda name: None if name in ("torch", "vllm") else name)
    extras.require_engine("upstream")
    extras.require_farm({"upstream"})
    with pytest.raises(JetfarmError, match=r"\[vllm\]"):
        extras.require_engine("vllm")
    with pytest.raises(JetfarmError, match=r"\[all\]"):
        extras.require_farm({"torch", "upstream"})


def test_a_flag_overrides_the_engine_argument_of_the_same_meaning():
    arguments = {"dtype": "bfloat16", "quantization": "awq", "seed": 1}
    config = Config(models={"m": ModelSettings(engine="vllm", engine_args=arguments)})
    assert recipes.recipe(config, "m", EngineFlags(dtype="float32", quantize="fp8")).settings.engine_args == {"seed": 1}
