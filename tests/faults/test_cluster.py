"""A three-node cluster, and proof that the checker of `make chaos` can fail."""

import asyncio
import copy
import os

import pytest

from benchmarks.chaos.check import violations
from jetfarm.broker import consumers
from jetfarm.broker.connection import connected
from jetfarm.config import Config
from tests.cluster import Cluster
from tests.deployment import Deployment
from tests.faults.watching import Streams, check_billed_once
from tests.rig import MODEL


async def test_streams_are_replicated_and_outlast_the_node_that_leads_them(tmp_path, postgres):
    async with Cluster(tmp_path) as cluster, Deployment(tmp_path, cluster.url, postgres.new_database()) as farm:
        await farm.start(streams={"replicas": 3})
        client = await farm.client()
        jobs = [await client.submit(model=MODEL, prompt="x" * 300_000)]
        await jobs[0].result()
        await cluster.until_whole()
        first, *others = (set(cluster.streams(node)) for node in cluster.nodes)
        assert others == [first, first]
        assert {"jetfarm_JOBS", "jetfarm_RESULTS", "jetfarm_TOKENS", "jetfarm_FILES", "jetfarm_LIMITS"} < first

        await farm.command("dispatcher", f"--config={os.devnull}", status=1)  # it would keep one replica
        streams = await Streams.start(client, 20)
        leader = cluster.streams(cluster.nodes[0])["jetfarm_TOKENS"]["cluster"]["leader"]
        cluster.nodes[int(leader[1:])].kill()
        jobs += await client.submit_many([{}] * 200, model=MODEL, prompt="x")
        await client.cancel(run="nothing")
        results = await streams.check() + [await job.result() for job in jobs]
        check_billed_once(await farm.bills(), results)
        await farm.command("audit")


async def test_readers_start_while_the_cluster_still_places_them_on_a_dead_node(tmp_path):
    async def read(connection):
        names = connection.names
        async with consumers.reading(connection, names.results_stream, names.under("results.*.*.*")) as reader:
            return await reader.read()

    async with Cluster(tmp_path) as cluster, Deployment(tmp_path, cluster.url, f"sqlite:///{tmp_path}/db") as farm:
        await farm.start(streams={"replicas": 3})
        await cluster.until_whole()
        async with connected(cluster.url, Config(), patience_s=45) as connection:
            leader = cluster.streams(cluster.nodes[0])["jetfarm_RESULTS"]["cluster"]["leader"]
            cluster.nodes[(int(leader[1:]) + 1) % 3].kill()
            assert await asyncio.gather(*(read(connection) for _ in range(12))) == [[]] * 12


SOUND = {
    "accepted": {"a": {"max_tokens": 2, "stream": True}},
    "chunks": {"a": [(0, [5], "x"), (1, [6], "y")]},
    "results": [
        {
            "id": "a",
            "status": "ok",
            "choices": [{"text": "xy", "token_ids": [5, 6], "finish_reason": "length"}],
            "usage": {"prompt_tokens": 3, "cached_tokens": 1},
            "price": {"input": 10**7, "cached_input": 10**6, "output": 10**8},
        }
    ],
    "bills": [("a", 3, 1, 2, 221)],
}


@pytest.mark.parametrize(
    ("problem", "damage"),
    [
        ("lost", lambda run: run["results"].clear()),
        ("second result", lambda run: run["results"].append(run["results"][0])),
        ("unbilled", lambda run: run["bills"].clear()),
        ("second bill", lambda run: run["bills"].append(run["bills"][0])),
        ("wrong bill", lambda run: run.update(bills=[("a", 3, 1, 2, 222)])),
        ("failed", lambda run: run["results"][0].update(status="error")),
        ("wrong length", lambda run: run["accepted"]["a"].update(max_tokens=3)),
        ("never accepted", lambda run: run["accepted"].clear()),
        ("broken stream", lambda run: run["chunks"]["a"].pop()),
        ("broken stream", lambda run: run["chunks"]["a"].insert(0, (0, [5], "x"))),
    ],
)
def test_the_chaos_checker_finds(problem, damage):
    run = copy.deepcopy(SOUND)
    assert violations(**run) == {}
    damage(run)
    assert violations(**run) == {problem: ["a"]}
