import random
import zipfile

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.xlsx import archive, sheet
from tests.ingest.tables.xlsx.books import SHEET, STRINGS, by_openpyxl, read, with_parts, with_rows

COMPOUND = b"\xd0\xcf\x11\xe0" + bytes(600)
ENTITIES = '<!DOCTYPE sst [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><sst><si><t>&b;</t></si></sst>'
NO_WORKBOOK = {"_rels/.rels": None, "xl/workbook.xml": None}

REFUSED = {
    "the file is empty": lambda: b"",
    "no xlsx workbook.*--input-format": lambda: b"a,b\n1,2\n",
    r"old \.xls": lambda: COMPOUND,
    "is encrypted": lambda: COMPOUND + "EncryptedPackage".encode("utf-16-le"),
    "OpenDocument": lambda: with_parts(NO_WORKBOOK | {"mimetype": "", "content.xml": ""}),
    "no workbook in it": lambda: with_parts(NO_WORKBOOK),
    "damaged.*not a zip": lambda: with_parts({})[:-100],
    "damaged.*lacks 'xl/worksheets": lambda: with_parts({SHEET: None}),
    "damaged.*mismatched tag": lambda: with_rows("<row>"),
    "damaged.*unknown encoding": lambda: with_parts({SHEET: '<?xml version="1.0" encoding="none"?><a/>'}),
    "damaged.*text that is not there": lambda: with_rows('<row><c t="s"><v>-1</v></c></row>'),
    "damaged.*over 16,384 columns": lambda: with_rows('<row><c r="XFE2"><v>1</v></c></row>'),
    "damaged.*packed in a way": lambda: with_parts({}, zipfile.ZIP_BZIP2),
    "entities": lambda: with_parts({STRINGS: ENTITIES}),
    "expands .* times, and the limit is 500": lambda: with_parts({STRINGS: bytes(33 << 20)}),
    "10,010 members": lambda: with_parts(dict.fromkeys(map(str, range(10_000)), ""), zipfile.ZIP_STORED),
    "list of members": lambda: with_parts({f"{index:060000}": "" for index in range(80)}),
    "XML tag over": lambda: with_rows(f'<row a="{"x" * (5 << 20)}"/>'),
    "64 levels deep": lambda: with_rows("<a>" * 100_000),
    "2,000 names": lambda: with_rows("".join(f"<a{index}/>" for index in range(3000))),
    "a cell is longer": lambda: with_rows("", strings=f"<si><t>{'x' * 1_100_000}</t></si>"),
    "cell is longer than": lambda: with_rows(f'<row><c t="str"><v>{"x" * 1_100_000}</v></c></row>'),
    "row 2 is longer": lambda: with_rows(
        "<row>" + '<c t="s"><v>0</v></c>' * 40 + "</row>", strings=f"<si><t>{'x' * 1_000_000}</t></si>"
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_no_sound_workbook_is_refused_by_name_and_cause(words):
    with pytest.raises(BadInput, match=f"^in.xlsx: .*{words}"):
        list(read(REFUSED[words]()).rows())


@pytest.mark.parametrize(
    ("module", "limit", "words"),
    [
        (archive, "EXPANDED_BYTES", "expands to"),
        (archive, "SMALL_PART_BYTES", "expands past"),
        (archive, "SMALL_PART_ELEMENTS", "sheets, styles or number formats"),
        (sheet, "ROW_CHARACTERS", "row 2 is longer"),
    ],
)
def test_the_limits_that_are_too_large_to_reach_in_a_test_hold(module, limit, words, monkeypatch):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(BadInput, match=words):
        read(with_rows("<row><c><v>123</v></c></row>"))


def test_damage_anywhere_gives_the_same_rows_or_a_message():
    data, rng = by_openpyxl(only=[["a", "b"], ["x", 1.5]]), random.Random(0)
    refused = 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[rng.choice([rng.randrange(len(data)), -rng.randrange(700)])] = rng.randrange(256)
        try:
            assert [row.cells for row in read(bytes(damaged)).rows()] == [{"a": "x", "b": 1.5}]
        except BadInput:
            refused += 1
    assert refused > 100
