import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from jetfarm.db import keys
from tests.released.sample import JOB, SAMPLES, SHAPES, farm_in, run_files


@pytest.mark.parametrize("release", ["0.1.0"])
async def test_what_a_release_stored_opens_whole(release, tmp_path):
    shutil.unpack_archive(SAMPLES / f"{release}.zip", tmp_path)
    outputs = {
        name: [json.loads(line) for line in (tmp_path / name / "out.jsonl").read_bytes().splitlines()]
        for name in (*SHAPES, "pipeline")
    }
    with closing(sqlite3.connect(tmp_path / "bills.db")) as db:
        [(billed,)] = db.execute("SELECT count(*) FROM bills")

    async with farm_in(tmp_path) as (rig, farm):
        assert await run_files(farm, tmp_path) == outputs
        text = (tmp_path / "billed.txt").read_bytes().decode()
        again = await farm.submit(id="billed", **JOB)
        assert (await again.result()).text == "".join([chunk.text async for chunk in again.stream()]) == text
        assert (await farm.job("queued", run="kept").result()).usage.completion_tokens == 3
        bills = await rig.settled()
        assert len(rig.engines[0].requests) == 1
        assert len(bills) == billed + 2
        assert sorted(bill.job_id for bill in bills if bill.run == "kept") == ["billed", "queued", "unbilled"]
        assert [key.digest for key in keys.listed(rig.db)] == [keys.digest_of((tmp_path / "key.txt").read_text())]
