import sys

from tests.ingest.compare.outputs import embedded, generated, scored, write_both
from tests.ingest.tables.xlsx.books import by_openpyxl


def test_the_report_says_whether_a_lead_could_be_chance(cli):
    for count, verdict in ((5, "could be chance"), (12, "is unlikely to be chance")):
        write_both(cli.folder, [scored([-1, -2], label=1)] * count, [scored([-4, -2], label=1)] * count)
        shown = cli("compare", "a.jsonl", "b.jsonl").stdout
        assert f"B's lead {verdict}" in shown
    assert "A 0.00%, B 100.00%" in shown
    assert "12 (lines 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, ...)" in shown
    assert "line 1: choice 0 scores -1 in A and -4 in B; the best is 0 in A and 1 in B" in shown


def test_embeddings_are_reported_by_their_similarity(cli):
    write_both(cli.folder, [embedded([1, 0])] * 2, [embedded([1, 0]), embedded([3, 4])])
    shown = cli("compare", "a.jsonl", "b.jsonl").stdout
    assert "Identical vectors 1 (50.00%)" in shown
    assert "Cosine similarity mean 0.800000, median 1.000000, 1st percentile 0.600000, least 0.600000" in shown
    assert "line 2: similarity 0.600000" in shown


def test_the_sheet_of_a_workbook_that_was_worked_on_can_be_named(cli):
    row = generated("7", id=1)
    write_both(cli.folder, [row], [])
    resaved = [list(row), list((row | {"output": 7}).values())]
    (cli.folder / "b.xlsx").write_bytes(by_openpyxl(Notes=[["to do"]], Results=resaved))
    assert "--sheet" in cli("compare", "a.jsonl", "b.xlsx", status=2).stderr
    assert "1 (100.00%)" in cli("compare", "a.jsonl", "b.xlsx", "--sheet=Results").stdout


def test_compare_needs_no_extra_and_no_home_and_prints_text_as_text(cli):
    text = "[red]é\x1b[2J\r\x9b\u202e"
    write_both(cli.folder, [generated(text), generated(None) | {"error": text}], [generated("x")] * 2)
    extras = ["torch", "transformers", "sqlalchemy", "numpy", "aiohttp", "psutil", "uvloop", "prometheus_client"]
    light = f"import sys; sys.modules.update(dict.fromkeys({extras})); from jetfarm.__main__ import main; main()"
    done = cli.finish(cli.spawn(sys.executable, "-c", light, "compare", "a.jsonl", "b.jsonl"))
    assert done.stdout.count(r"'[red]é\x1b[2J\r\x9b\u202e'") == 2
    assert not cli.home.exists()
    assert "has the column 'gold'" in cli("compare", "a.jsonl", "b.jsonl", "--label-column=gold", status=2).stderr
