"""Runs over files through the real command, with a real model."""

import csv
import gzip
import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import openpyxl
import pyarrow.parquet
import pytest

from jetfarm.cli.choices import listed_choices
from jetfarm.cli.progress import Speed
from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.tally import Tally
from tests.servers import WAIT_S

IDS = ["007", "1e5", "NA", "12345678901234567890"]
TEXTS = ["café; au lait", 'say "hi"\non two lines', "=1+1", "{x} {{ y }}"]


def saved(rows, delimiter=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    return text.getvalue()


def test_files_as_people_save_them_give_the_same_result_in_every_format(standing, tiny_model, tmp_path):
    rows = list(zip(IDS, TEXTS, strict=True))
    excel = saved([["Export of May", ""], ["", ""], ["id", " Text "], *rows[:2], ["", ""], *rows[2:]], ";", "\r\n")
    (tmp_path / "EXPORT.CSV").write_bytes(excel.encode("cp1252"))
    (tmp_path / "unicode.txt").write_bytes(saved([["id", "text"], *rows], "\t", "\r\n").encode("utf-16"))
    clean = gzip.compress(saved([["id", "text"], *rows]).encode())
    options = ["--model", tiny_model, "--prompt=Say {text}", "--max-tokens=3"]

    standing("run", tmp_path / "EXPORT.CSV", "-o", tmp_path / "a.xlsx", *options)
    standing("run", tmp_path / "unicode.txt", "-o", tmp_path / "b.parquet", *options)
    piped = [sys.executable, "-m", "jetfarm", "run", "-", "-o", tmp_path / "c.json", *options]
    subprocess.run(list(map(str, piped)), input=clean, env=standing.env, check=True)

    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    tables = [
        pyarrow.parquet.read_table(tmp_path / "b.parquet").to_pylist(),
        json.loads((tmp_path / "c.json").read_text()),
    ]
    assert tables[0] == tables[1]
    assert [(row["id"], row["text"], row["error"]) for row in tables[0]] == [(*row, None) for row in rows]
    assert [(row[0], row[1], row[4]) for row in list(sheet.values)[1:]] == [
        (row["id"], row["text"], row["prompt_tokens"]) for row in tables[0]
    ]
    assert {cell.data_type for cell in sheet["B"]} == {"s"}


def test_a_dry_run_foretells_the_bill_and_a_detached_run_is_collected(standing, tiny_model, tmp_path):
    source, output, summary = tmp_path / "in.csv", tmp_path / "out.csv", tmp_path / "summary.json"
    source.write_text(saved([["prompt"], ["One"], ["word " * 5000], ["Two"], ["One"]]))
    command = ["run", source, "-o", output, "--model", tiny_model, "--max-tokens=2", "--summary", summary]
    assert "in.csv, line 3" in standing(*command, "--dry-run").stdout
    foretold = json.loads(summary.read_text())
    assert sorted(tmp_path.iterdir()) == [source, summary]
    assert "Name an embedding model" in standing("embed", source, "--model", tiny_model, "--dry-run", status=2).stderr

    name = standing(*command, "--detach").stdout.strip()
    assert (json.loads(summary.read_text())["status"], output.exists()) == ("detached", False)
    said = standing(*command, status=3).stderr
    assert re.search(r"1 row failed with context_length_exceeded\. .*in\.csv, line 3: .* takes [\d,]+", said)
    totals = json.loads(summary.read_text())
    assert totals.items() >= {"run": name, "rows": 4, "resumed": 4, "duplicates": 1, "status": "done"}.items()
    assert totals["prompt_tokens"] == foretold["prompt_tokens"]


def test_score_reports_its_accuracy_with_a_bar_on_a_terminal(standing, tiny_model, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,Answer\nThe sky is,blue\nThe road is,a very long road\n")
    (tmp_path / "choices.txt").write_text(" blue\n a very long road\n")
    command = ["score", "in.csv", "-o", "out.csv", "--model", tiny_model, "--choices-file=choices.txt", "--best-text"]
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as terminal:
        process = subprocess.Popen(
            [sys.executable, "-m", "jetfarm", *map(str, command), "--label-column=answer"],
            cwd=tmp_path,
            env=standing.env | {"TERM": "xterm"},
            stderr=theirs,
        )
        assert process.wait(WAIT_S) == 0
        shown = terminal.read(65536).decode()
        os.close(theirs)
    assert "\x1b[?25l" in shown
    assert "Accuracy: 50.0% (1 of 2" in shown
    assert [row["best_text"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())] == ["blue"] * 2


def test_a_private_farm_that_is_killed_halfway_bills_each_row_once(cli, tiny_model):
    (cli.folder / "in.csv").write_text(saved([["prompt"], *([f"Row {number}"] for number in range(60))]))
    (cli.folder / "farm.toml").write_text("[worker]\nslots = 2\n[streams]\nack_wait_s = 2\n")
    command = ["run", "in.csv", "-o", "out.csv", "--model", tiny_model, "--max-tokens=40", "--config=farm.toml"]
    first, deadline_s = cli.start(*command), time.monotonic() + 3 * WAIT_S
    log = cli.folder / "out.csv.jetfarm-wal"
    while not (log.exists() and b"finish_reason" in log.read_bytes()):
        assert first.poll() is None and time.monotonic() < deadline_s  # noqa: PT018
        time.sleep(0.01)
    first.send_signal(signal.SIGKILL)
    cli.finish(first, -signal.SIGKILL)
    assert not (cli.folder / "out.csv").exists()

    cli(*command, "--summary=summary.json")
    [bill], totals = json.loads(cli("usage", "--json").stdout), json.loads((cli.folder / "summary.json").read_text())
    assert (bill["jobs"], bill["completion_tokens"], totals["resumed"]) == (60, totals["completion_tokens"], 60)
    assert sorted(path.name for path in cli.folder.glob("out*")) == ["out.csv", "out.csv.jetfarm"]


def test_python_finds_the_standing_farm_from_inside_a_running_loop(standing, tiny_model):
    program = f"""
import asyncio, jetfarm
async def cell():
    print(jetfarm.run([{{"prompt": "Hi"}}], model={str(tiny_model)!r}, max_tokens=2)[0]["prompt_tokens"] > 0)
asyncio.run(cell())
"""
    assert standing.finish(standing.spawn(sys.executable, "-c", program)).stdout == "True\n"


def test_progress_goes_by_the_last_minute():
    speed, tally = Speed(), Tally(rows=10_000, done=4_000, failed=2, prompt_tokens=10**6, cost_nanos=15 * 10**8)
    speed.note(0, tally)
    assert speed.describe(tally).endswith("unknown time left")
    speed.note(9_000, tally)
    tally.done, tally.completion_tokens = 4_100, 12_000
    speed.note(9_010, tally)
    assert speed.describe(tally) == "4,100/10,000 rows, 2 failed, 1,200 tokens/s, cost 1.5, 9 min 50 s left"


@pytest.mark.parametrize(
    ("text", "expected"),
    [('\ufeff["a,b", " c"]', ["a,b", " c"]), ("[x]\r\n\r\n y\r\n", ["[x]", " y"]), ('["a", 1]', "list"), ("", "no")],
)
def test_choices_come_from_a_list_or_from_lines(tmp_path, text, expected):
    (path := tmp_path / "choices").write_bytes(text.encode())
    if isinstance(expected, list):
        assert listed_choices(None, path, None) == expected
    else:
        with pytest.raises(BadInput, match=expected):
            listed_choices(None, path, None)


def test_a_schema_gives_each_field_a_column_and_two_such_outputs_compare(standing, tiny_model, tmp_path):
    fields = {"mood": {"enum": ["glad", "sad"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}}
    (tmp_path / "schema.json").write_text(json.dumps({"properties": fields, "required": list(fields)}), "utf-8-sig")
    (tmp_path / "in.csv").write_text(saved([["prompt"], *([f"row {number}"] for number in range(8))]))
    asked = ("run", tmp_path / "in.csv", "--model", tiny_model, "--schema", tmp_path / "schema.json")
    standing(*asked, "-o", tmp_path / "a.parquet")
    standing(*asked, "-o", tmp_path / "b.jsonl", "--temperature", 2)
    rows = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert [{name: row[name] for name in fields} for row in rows] == [json.loads(row["output"]) for row in rows]
    assert {row["stars"] for row in rows} <= {1, 2, 3, 4, 5}
    standing("compare", tmp_path / "a.parquet", tmp_path / "b.jsonl")
    assert "cut off after 3 tokens" in standing(*asked, "-o", tmp_path / "c.csv", "--max-tokens", 3, status=3).stderr
