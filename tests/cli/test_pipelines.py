"""A pipeline through the real commands, on a farm whose engine is scripted."""

import asyncio
import json

import pytest

from jetfarm.cli.commands import runs
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.place import Place
from jetfarm.cli.run_flags import RunFlags
from jetfarm.errors import BadInput
from jetfarm.protocol.money import money_text
from tests.ingest.pipeline.piped import step
from tests.rig import MODEL


async def test_a_file_from_embed_is_searched_and_the_summary_has_each_step(rig, cli):
    rig.prefix = "jetfarm"
    await rig.start()
    (cli.folder / "corpus.csv").write_text("text\nred\ngreen\n")
    (cli.folder / "in.csv").write_text("text,size\ngreen,1\nred,many\nred,9\n")
    (cli.folder / "steps.toml").write_text(
        step("found", "retrieve", corpus="vectors.csv", document="{text}", top=1)
        + step("answer", prompt="{found.documents}", when="{size} < 5")
    )
    await asyncio.to_thread(
        cli, "embed", "corpus.csv", "-o", "vectors.csv", "--model", MODEL, "--prompt={text}", "--nats", rig.url
    )
    assert (cli.folder / "vectors.csv").read_text().startswith("text,embedding,error\n")
    for over_it in (["-o", "vectors.csv"], ["-o", "out.json", "--summary", "vectors.csv"]):
        command = ["run", "in.csv", *over_it, "--overwrite", "--pipeline=steps.toml", "--nats", rig.url]
        assert "The pipeline reads vectors.csv" in (await asyncio.to_thread(cli, *command, status=2)).stderr
    command = ["run", "in.csv", "-o", "out.json", "--pipeline=steps.toml", "--summary=summary.json", "--nats", rig.url]
    said = (await asyncio.to_thread(cli, *command, status=3)).stderr
    assert "in.csv, line 3: step 'answer'" in said
    assert "Step answer: 2 rows, 1 failed, 1 skipped. Tokens: " in said
    rows, summary = (json.loads((cli.folder / name).read_text()) for name in ("out.json", "summary.json"))
    assert [row["found.documents"] for row in rows] == [["green"], ["red"], ["red"]]
    bills = [bill for bill in await rig.settled() if bill.run == summary["run"]]
    assert [(each["name"], each["cost"]) for each in summary["steps"]] == [
        (name, money_text(sum(bill.cost_nanos for bill in bills if bill.kind == kind)))
        for name, kind in (("found", "embed"), ("answer", "chat"))
    ]


@pytest.mark.parametrize(
    "name", ["model", "system", "max_tokens", "temperature", "schema", "prompt", "dry_run", "detach"]
)
def test_a_flag_that_cannot_apply_is_refused_by_name(tmp_path, name):
    given = {name: 0 if name == "temperature" else "1"}
    files = RunFlags("in.csv", **{name: given.pop(name)} if hasattr(RunFlags, name) else {})
    with pytest.raises(BadInput, match=f"--{name.replace('_', '-')} does not go with --pipeline"):
        runs.run(files=files, pipeline=tmp_path, flags=EngineFlags(), place=Place(tmp_path, None, None, None), **given)
