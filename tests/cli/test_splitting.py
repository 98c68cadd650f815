"""A split fleet as its operator meets it: what starts, and what the farm says of it."""

import json
from pathlib import Path

import msgspec
import pytest

from jetfarm.broker import overview, signals
from jetfarm.cli import farms, recipes, reports
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.lineup import launches, line_up
from jetfarm.cli.place import Place
from jetfarm.cli.placement import Gpu
from jetfarm.config import parse_config
from jetfarm.errors import BadInput
from jetfarm.ingest.gateway import prospects
from tests.dispatcher.planning import lease
from tests.rig import MODEL
from tests.servers import until

TOML = '[models.m]\nprefill_workers = 1\n[models.plain]\ndevice = "cpu"\n'
CONFIG = parse_config(Path("farm.toml"), TOML.encode())


def test_up_starts_prefill_workers_beside_decode_workers_and_shares_cards_and_cores_with_them():
    lineup = line_up(CONFIG, None, EngineFlags(), None)
    found = launches(lineup, CONFIG, None, [Gpu(number, str(number)) for number in range(3)], 8)
    assert [each.arguments[-1] for each in found] == ["--role=decode", "--role=decode", "--role=prefill", "--threads=2"]
    assert len({each.gpus for each in found}) == 4
    assert [each.role for each in launches(lineup.unsplit(), CONFIG, 1, [], 8)] == ["both", "both"]
    with pytest.raises(BadInput, match=r"1 for m, 1 for m \(prefill\)"):
        launches(lineup, CONFIG, None, [Gpu(0, "0")], 8)


def test_autoscaling_leaves_prefill_workers_out_of_the_crew(tmp_path):
    (path := tmp_path / "farm.toml").write_text(TOML)
    first, crews = farms._crews(Place(tmp_path, config_path=path), ["m"], 0, 2, EngineFlags(device="cpu"))
    assert [each.role for each in first] == ["prefill"]
    assert [each.role for each in crews["m"].launches] == ["decode", "decode"]


def test_the_role_reaches_the_engine_leaves_the_edition_alone_and_is_refused_for_a_provider():
    prefill, decode = (recipes.recipe(CONFIG, "m", EngineFlags(), role) for role in ("prefill", "decode"))
    assert (prefill.options(CONFIG, None).role, prefill.edition()) == ("prefill", decode.edition())
    with pytest.raises(BadInput, match="cannot honour --role decode"):
        recipes.recipe(CONFIG, "m", EngineFlags(upstream_url="http://127.0.0.1:1/v1"), "decode")


async def test_a_lone_prefill_worker_is_listed_and_serves_nothing(rig, tmp_path, capsys):
    farm = await rig.start(workers=0)
    lone = lease("p", model=MODEL, role="prefill", prefill_tokens=7, ttl_s=600)
    await signals.announce(rig.operator, rig.names.leases, lone)
    job = await farm.submit(model=MODEL, prompt="x" * 2000, max_tokens=1)
    await until(lambda: rig.dispatcher.fleet().workers)
    assert prospects.serving(await overview.fleet(rig.operator), MODEL) == []
    gauges = {each.name: each.value for each in await rig.dispatcher.gauges() if each.labels.get("state") == "serving"}
    assert gauges == {"workers": 0, "prefill_workers": 1}

    (path := tmp_path / "farm.toml").write_text(f'prefix = "{rig.prefix}"')
    place = Place(tmp_path, nats=rig.url, config_path=path)
    await reports.status(place, as_json=True)
    (listed,) = json.loads(capsys.readouterr().out)["workers"]
    assert (listed["role"], listed["prefill_tokens"], listed["decode_tokens"]) == ("prefill", 7, 0)
    await reports.status(place, as_json=False)
    text = capsys.readouterr().out
    assert "start one with `--role decode`" in text
    assert "is idle: no decode worker" in text

    await rig.add_worker()
    assert (await job.result()).usage.completion_tokens == 1


def test_status_names_only_the_workers_that_have_no_partner():
    prefill = lease("p", role="prefill", edition="a")
    decode = msgspec.structs.replace(prefill, worker="d", role="decode")
    other = msgspec.structs.replace(decode, worker="other", edition="b")
    (line,) = reports.unpaired([prefill, decode, other, lease()])
    assert line.startswith("The worker other ")
    assert "computes all prompts" in line


async def test_up_is_ready_with_both_sides_and_status_counts_what_each_computed(cli, tiny_model):
    model = f'source = {json.dumps(tiny_model)}\ndevice = "cpu"\nspeculation = "off"\nprefill_workers = 1\n'
    (cli.folder / "farm.toml").write_text(f"[worker]\nkv_cache_mb = 16\n[models.m]\n{model}")
    cli.up("--config=farm.toml")

    def counts():
        workers = json.loads(cli("status", "--json").stdout)["workers"]
        return {each["role"]: (each["prefill_tokens"], each["decode_tokens"], each["jobs"]) for each in workers}

    assert counts() == {"prefill": (0, 0, 0), "decode": (0, 0, 0)}
    async with Place(cli.home).farm("default") as farm:
        options = {"model": "m", "min_tokens": 8, "max_tokens": 8}
        for prompt in ([7] * 100, [9] * 321):  # too short to be handed over, and 20 pages and a token
            await (await farm.submit(prompt=prompt, **options)).result()
    found = await until(lambda: (now := counts())["decode"][2] == 2 and now["prefill"][0] >= 320 and now)
    assert found["prefill"][:2] == (320, 0)
    assert found["decode"][0] <= 101
    assert found["decode"][1] >= 14
