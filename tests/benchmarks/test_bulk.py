import dataclasses
import json
import sys

import pytest

from benchmarks.bulk import command, files
from benchmarks.bulk.targets import Size, verdicts
from benchmarks.load.jobs import answer
from benchmarks.load.processes import Failed


async def test_the_timed_command_answers_and_bills_every_row(tmp_path):
    files.write_input(tmp_path / "in.parquet", 300)
    measured = await command.measure(tmp_path / "in.parquet", 300)
    assert measured.timing.cpu_us.keys() == {"client", "nats-server", "dispatcher", "ledger", "worker"}


async def test_the_peak_is_the_commands_own_and_not_its_parents():
    ballast = b"x" * 150_000_000
    metered = await command.metered([sys.executable, "-S", "-c", "print(len(b'x' * 50_000_000))"])
    assert 50_000_000 < metered.peak_bytes < 100_000_000 < len(ballast)


async def test_a_command_that_fails_gives_no_figure():
    with pytest.raises(Failed, match="status 1:\nno luck"):
        await command.metered([sys.executable, "-S", "-c", "raise SystemExit('no luck')"])


@pytest.mark.parametrize(
    ("results", "message"), [([0, 1], "fewer rows"), ([0, 1, 2, 3], "more rows"), ([0, 2, 1], "Row 2 of the output")]
)
def test_a_lost_added_or_misplaced_result_fails_the_check(tmp_path, results, message):
    same = {"output": answer(16)[1], "finish_reason": "stop", "completion_tokens": 16, "error": None}
    rows = [
        {"id": number, "text": files.SHAPE.text(number), "prompt_tokens": files.SHAPE.tokens(result), **same}
        for number, result in enumerate(results)
    ]
    (tmp_path / "out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(Failed, match=message):
        files.check_output(tmp_path / "out.jsonl", 3)


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"rows_per_s": 900}, ["11.11x"]),
        ({"farm_jobs_per_s": 1260}, ["79.4%"]),
        ({"peak_bytes": 500_000_000}, ["500 MB"]),
    ],
)
def test_each_target_can_be_missed_alone(change, missed):
    small = Size(100_000, 1000, 1100, 499_000_000)
    found = [words for words, met in verdicts(small, dataclasses.replace(small, rows=10**6, **change)) if not met]
    assert all(figure in words for figure, words in zip(missed, found, strict=True))
