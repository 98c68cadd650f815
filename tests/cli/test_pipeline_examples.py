"""Both pipeline examples on real models, with the command killed before its last model has a worker."""

import asyncio
import contextlib
import csv
import json
import signal
import sys
import tomllib
from decimal import Decimal
from pathlib import Path

import pytest

from jetfarm.broker import overview
from jetfarm.db import bills
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import start_engine
from tests.servers import until

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SCRIPTED = "HuggingFaceTB/SmolLM2-360M-Instruct"  # no other test downloads its 720 MB


@pytest.fixture
def engines():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def killed_and_resumed(engines, rig, cli):
    async def serve(model):
        if model == SCRIPTED:
            await rig.add_worker(model)
            return
        options = EngineOptions(model, device="cpu", speculation="off", kv_cache_bytes=128 * 2**20, threads=1)
        engine = engines.enter_context(contextlib.closing(await asyncio.to_thread(start_engine, options)))
        await rig.add_worker(model, engine)

    async def has_waiting_jobs(model):
        return any(queue.model == model for queue in (await overview.overview(rig.operator)).queues)

    async def run(example, command, bills_before):
        """Returns the ledger's lines, by model."""
        prices = tomllib.loads((EXAMPLES / example / "prices.toml").read_text())
        *earlier, last = prices["models"]
        rig.prefix = "jetfarm"
        await rig.start(workers=0, **prices)
        cli.env |= {"JETFARM_NATS": rig.url, "JETFARM_DB": rig.db_url}
        first = cli.spawn(*command)
        for model in earlier:
            await serve(model)
        await until(lambda: first.poll() is not None or len(list(bills.bills_since(rig.db, 0))) >= bills_before, 240)
        assert first.poll() is None, first.communicate()
        await until(lambda: has_waiting_jobs(last))
        first.kill()
        cli.finish(first, -signal.SIGKILL)

        second = cli.spawn(*command)
        await serve(last)
        said = (await asyncio.to_thread(cli.finish, second)).stderr
        await rig.settled()
        lines = json.loads((await asyncio.to_thread(cli, "usage", "--by=model", "--json")).stdout)
        assert "Resumed: " in said
        return [next(line for line in lines if line["model"] == model) for model in prices["models"]], said

    return run


def step_costs(said):
    lines = [line for line in said.splitlines() if line.startswith("Step ") and "Cost: " in line]
    return [Decimal(line.split()[-1].rstrip(".")) for line in lines]


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


async def test_answering_bills_every_step_once(cli, killed_and_resumed):
    passages, questions = 24, 16
    lines, said = await killed_and_resumed("answering", [EXAMPLES / "answering/run.sh"], passages + 2 * questions)
    rows = rows_of(cli.folder / "answering/answers.csv")
    assert [line["jobs"] for line in lines] == [passages + questions, questions, questions - 1]
    assert [Decimal(line["cost"]) for line in lines[1:]] == step_costs(said)[1:]
    assert json.loads(rows[3]["best.ids"])[0] == "lighthouse-age"
    assert "1871" in rows[3]["answer.output"]
    assert (rows[-1]["answer.output"], rows[-1]["error"]) == ("", "")  # no passage bears on it


async def test_the_cascade_bills_every_step_once(cli, killed_and_resumed):
    folder = EXAMPLES / "cascade"
    command = [sys.executable, "-m", "jetfarm", "run", folder / "messages.csv", "-o", "sorted.csv"]
    lines, said = await killed_and_resumed("cascade", [*command, "--pipeline", folder / "pipeline.toml"], 32)
    rows = rows_of(cli.folder / "sorted.csv")
    threshold = float(tomllib.loads((folder / "pipeline.toml").read_text())["steps"]["large"]["when"].split()[-1])
    doubtful = [row for row in rows if float(row["small.confidence"]) < threshold]
    assert 0 < len(doubtful) < len(rows) == 32
    assert [row for row in rows if row["topic.source"] == "large.best_text"] == doubtful
    assert [line["jobs"] for line in lines] == [len(rows), len(doubtful)]
    assert [Decimal(line["cost"]) for line in lines] == step_costs(said)
