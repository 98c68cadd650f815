"""What a user stores with a release: streams, a database and journals. `python -m tests.released.sample` packs one."""

import asyncio
import contextlib
import shutil
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from jetfarm.db import keys
from jetfarm.ingest.bulk.shapes import EmbedTable, ScoreTable
from jetfarm.ingest.bulk.template import Template
from tests.ingest.bulk.runs import Files, asking
from tests.ingest.pipeline.piped import Piped, step
from tests.rig import MODEL, Rig
from tests.servers import NatsServer

SAMPLES = Path(__file__).parent
TEXTS = ["one", "deux, « 2 »", "three\n3"]
JOB = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "run": "kept", "stream": True}
SHAPES = {
    "run": asking(system="Be brief."),
    "score": ScoreTable(model_name=MODEL, template=Template("{text}"), choices=["a", "bb"]),
    "embed": EmbedTable(model_name=MODEL, template=Template("{text}")),
}


@contextlib.asynccontextmanager
async def farm_in(folder):
    with NatsServer(folder / "nats") as server:
        async with contextlib.AsyncExitStack() as stack:
            rig = Rig(server.url, f"sqlite:///{folder / 'bills.db'}", stack)
            rig.prefix = "jetfarm"
            yield rig, await rig.start(streams={"retention_s": 1e9})  # so that a sample does not age
        server.kill(signal.SIGINT)


async def run_files(farm, folder):
    """Each run, begun or resumed. Returns their outputs."""
    outputs = {}
    for name, shape in SHAPES.items():
        (folder / name).mkdir(exist_ok=True)
        files = Files(folder / name)
        files.write(TEXTS)
        await files(farm, shape)
        outputs[name] = files.read()
    piped = Piped(folder / "pipeline")
    if not piped.folder.exists():
        piped.folder.mkdir()
        piped.write(TEXTS)
        await piped.embed(farm, ["a page", "another page"])
        piped.steps(
            step("found", "retrieve", corpus="corpus.jsonl", document="{text}"),
            step("best", "rerank", documents_column="found.documents", top=1),
            step("answer", prompt="{best.documents} {text}", when="{found.top_score} > 0"),
        )
    await piped(farm)
    return outputs | {"pipeline": piped.read()}


async def fill(folder):
    async with farm_in(folder) as (rig, farm):
        await run_files(farm, folder)
        secret, key = keys.mint("Zoë", 100, name="kept")
        keys.add(rig.db, key)
        (folder / "key.txt").write_text(secret)
        (folder / "billed.txt").write_bytes((await (await farm.submit(id="billed", **JOB)).result()).text.encode())
        await rig.settled()
        await rig.stop(rig.ledger)
        await (await farm.submit(id="unbilled", **JOB)).result()
        await rig.stop(rig.engines[0].worker)
        await rig.stop(rig.dispatcher)
        await farm.submit(id="queued", **JOB)


if __name__ == "__main__":
    name = SAMPLES / version("jetfarm")
    if Path(f"{name}.zip").exists():
        sys.exit(f"{name}.zip is what that release stored, and stays as it is. Raise the version first.")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(fill(Path(scratch)))
        for path in Path(scratch).glob("nats/nats.*"):
            path.unlink()
        shutil.make_archive(str(name), "zip", scratch)
