"""A stream moves between two torch engines at the worst moments, through the real log."""

import contextlib
import json

import pytest

from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.faults.watching import Dying, check_stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = {"🦀": {"enum": ["red", "blue"]}, "legs": {"type": "integer", "minimum": 0, "maximum": 99}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
CRABS = {"type": "json_schema", "json_schema": {"name": "crabs", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def engine():
    with contextlib.closing(TorchEngine(EngineOptions(MODEL, "float32", "cpu", "off", 64 * 2**20))) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompt": "🦀🦀🦀🦀🦀🦀🦀🦀", "temperature": 0},
        {"prompt": "1, 2, 3, 4, 5,", "temperature": 0, "stop": " 7, 8, 9"},
        {"prompt": "1, 2, 3, 4, 5,", "temperature": 0, "stop": " 7, 8, 0"},
        {"prompt": "海は広い。山は", "temperature": 0.8, "seed": 5, "frequency_penalty": 0.5},
    ],
    ids=["inside a character", "inside a stop string", "inside a false start of one", "sampled"],
)
async def test_the_next_worker_continues_as_if_nothing_had_happened(rig, engine, arguments):
    farm = await rig.start(workers=0, worker={"lease_s": 2}, streams={"ack_wait_s": 3600})
    first = Dying(engine)
    await rig.add_worker(MODEL, first)
    job = await farm.submit(model=MODEL, max_tokens=24, stream=True, **arguments)
    reader, chunks = job.stream(), []
    while not chunks or chunks[-1].text:
        chunks.append(await anext(reader))
    await first.finished.wait()
    await rig.kill(first.worker)

    await rig.add_worker(MODEL, engine)
    chunks += [chunk async for chunk in reader]
    moved, undisturbed = await job.result(), await (await farm.submit(model=MODEL, max_tokens=24, **arguments)).result()
    await rig.kill(engine.worker)
    check_stream(chunks, moved)
    assert moved.choices == undisturbed.choices
    assert "\ufffd" not in moved.text[:-1]


async def test_the_next_worker_keeps_to_the_schema(rig, engine):
    farm = await rig.start(workers=0, worker={"lease_s": 2}, streams={"ack_wait_s": 3600})
    asked = {"model": MODEL, "prompt": "A crab:", "max_tokens": 40, "seed": 5, "response_format": CRABS}
    first = Dying(engine, is_last=lambda _: True)
    await rig.add_worker(MODEL, first)
    job = await farm.submit(stream=True, **asked)
    reader = job.stream()
    chunks = [await anext(reader)]
    await first.finished.wait()
    await rig.kill(first.worker)

    await rig.add_worker(MODEL, engine)
    chunks += [chunk async for chunk in reader]
    moved, undisturbed = await job.result(), await (await farm.submit(**asked)).result()
    await rig.kill(engine.worker)
    check_stream(chunks, moved)
    assert moved.choices == undisturbed.choices
    assert list(json.loads(moved.text)) == ["🦀", "legs"]
