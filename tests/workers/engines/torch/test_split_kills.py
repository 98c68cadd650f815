"""A real worker process gets SIGKILL when half of a piece has passed through its socket."""

import asyncio
import contextlib
import json
import os
import sys

import pytest

from jetfarm.broker import overview
from tests.deployment import Role
from tests.rig import MODEL, cost_nanos
from tests.servers import until
from tests.workers.engines.driving import Reference
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.test_split_farm import JOB, PROMPT, freed, outcomes, received

WIDE = {"num_hidden_layers": 4, "num_key_value_heads": 6, "head_dim": 128, "initializer_range": 0.1}
PIECE_TOKENS = 80  # at 24 KiB each
PASSED_BYTES = 3 << 20  # a piece and a half
OPTIONS = {"threads": 1, "kv_cache_bytes": 16 << 20, "speculation": "off"}
LEASE_S = 3


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), **WIDE)


@contextlib.asynccontextmanager
async def relay(port, when_spent):
    """A way to the server that passes PASSED_BYTES in each direction, and then calls `when_spent` and closes."""

    async def pump(reader, writer):
        left = PASSED_BYTES
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while left and (data := await reader.read(left)):
                writer.write(data)
                left -= len(data)
            if not left:
                when_spent()

    async def join(reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, to_server), pump(from_server, writer))

    async with await asyncio.start_server(join, "127.0.0.1", 0) as server:
        yield f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@contextlib.asynccontextmanager
async def doomed(role, model, rig, nats_server, folder):
    """Yields the process and its edition, once it has a lease."""
    (config := folder / "farm.toml").write_text(
        f'prefix = "{rig.prefix}"\nworker = {{lease_s = {LEASE_S}, kv_cache_mb = 16, threads = 1}}\n'
        f'models."{MODEL}" = {{source = {json.dumps(model)}, dtype = "float32", device = "cpu", speculation = "off"}}'
    )
    async with relay(nats_server.port, lambda: victim.kill()) as url:
        flags = [f"--model={MODEL}", f"--role={role}", f"--nats={url}", f"--config={config}", f"--home={folder}"]
        victim = Role("worker", [sys.executable, "-m", "jetfarm", "worker", *flags], os.environ, folder / "worker.log")

        async def leases():
            return (await overview.fleet(rig.operator)).workers

        try:
            await victim.until_status(200)
            [lease] = await until(leases)
            yield victim, lease.edition
        finally:
            victim.kill()


async def check(job, rig, model):
    streamed, result = [token async for chunk in job.stream() for token in chunk.token_ids], await job.result()
    Reference(model).check_greedy(PROMPT, result.choices[0])
    [bill] = await rig.settled()
    assert (streamed, len(streamed)) == (result.choices[0].token_ids, JOB["max_tokens"])
    assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (len(PROMPT), 0)
    assert bill.cost_nanos == cost_nanos(result.usage)


async def test_a_decoder_keeps_the_whole_pieces_of_a_killed_prefill_worker(start, wide, rig, nats_server, tmp_path):
    decoder = start(wide, **OPTIONS)
    farm = await rig.start(workers=0, worker={"lease_s": LEASE_S})
    async with doomed("prefill", wide, rig, nats_server, tmp_path) as (victim, edition):
        await rig.add_worker(engine=decoder, role="decode", edition=edition)
        await check(await farm.submit(**JOB, stream=True), rig, wide)
        assert not victim.alive
    assert (outcomes(decoder), received(decoder)) == ({"silent": 1}, PIECE_TOKENS)
    assert decoder.capacity().prefill_tokens == len(PROMPT) - PIECE_TOKENS
    await freed(decoder)
    await rig.kill(decoder.worker)


async def test_the_job_of_a_killed_decoder_runs_on_another_and_its_pages_are_let_go(
    start, wide, rig, nats_server, tmp_path
):
    prefiller, second = start(wide, **OPTIONS), start(wide, **OPTIONS)
    farm = await rig.start(workers=0, worker={"lease_s": LEASE_S})
    async with doomed("decode", wide, rig, nats_server, tmp_path) as (victim, edition):
        await rig.add_worker(engine=prefiller, role="prefill", edition=edition)
        job = await farm.submit(**JOB, stream=True)
        await until(lambda: not victim.alive)
    assert prefiller.worker.figures.traffic.tokens["sent"] == 2 * PIECE_TOKENS
    await rig.add_worker(engine=second, role="decode", edition=edition)
    await check(job, rig, wide)
    assert (outcomes(second), received(second), prefiller.capacity().prefill_tokens) == ({"complete": 1}, 288, 288)
    await freed(prefiller, second)
    for engine in (prefiller, second):
        await rig.kill(engine.worker)
