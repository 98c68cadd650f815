"""Workbooks in memory: from other libraries, from bare XML, and from jetfarm."""

import io
import zipfile
from dataclasses import dataclass

import openpyxl
import xlsxwriter

from jetfarm.ingest.tables import xlsx
from jetfarm.ingest.tables.rows import ReadOptions, Row, WriteOptions

SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"


@dataclass
class Listed:
    listed: list
    columns: list | None = None
    name: str = "in.jsonl"

    def rows(self):
        return (Row(number, cells) for number, cells in enumerate(self.listed, 1))

    def place(self, row):
        return f"{self.name}, line {row.line}"


def read(data, **options):
    return xlsx.read(lambda: io.BytesIO(data), "in.xlsx", ReadOptions(**options))


def cells_of(data, **options):
    rows = list(read(data, **options).rows())
    assert [row.fault for row in rows if row.fault] == []
    return [dict(row.cells) for row in rows]


def written(table, added=(), values=None):
    output, file = xlsx.output("out.xlsx", table, added, WriteOptions()), io.BytesIO()
    for row in table.rows():
        output.note(row)
    with output.writing(file) as write:
        for index, row in enumerate(table.rows()):
            write(row, values[index] if values else ())
    return file.getvalue()


def by_xlsxwriter(fill, **options):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True} | options) as book:
        fill(book, book.add_worksheet())
    return file.getvalue()


def by_openpyxl(hidden=(), iso_dates=False, **sheets):
    book, file = openpyxl.Workbook(iso_dates=iso_dates), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    if not hidden:
        del book["Sheet"]
    book.save(file)
    return file.getvalue()


def in_openpyxl(data):
    return openpyxl.load_workbook(io.BytesIO(data)).active


def with_parts(parts, method=zipfile.ZIP_DEFLATED):
    """A workbook whose one shared string is `a`, with these parts replaced or added."""
    source, file = zipfile.ZipFile(io.BytesIO(by_xlsxwriter(lambda _, sheet: sheet.write(0, 0, "a")))), io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in ({name: source.read(name) for name in source.namelist()} | parts).items():
            if content is not None:
                archive.writestr(name, content)
    return file.getvalue()


def with_rows(xml, before="", **parts):
    """Under the header `a`."""
    header = '<row><c t="inlineStr"><is><t>a</t></is></c></row>'
    strings = {STRINGS: f"<sst>{parts['strings']}</sst>"} if parts else {}
    return with_parts({SHEET: f"<worksheet>{before}<sheetData>{header}{xml}</sheetData></worksheet>"} | strings)
