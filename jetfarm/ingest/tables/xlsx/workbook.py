"""What a workbook says of itself: its sheets, its number formats and its strings."""

import posixpath
from dataclasses import dataclass
from urllib.parse import unquote

from jetfarm.ingest.tables.xlsx import numbers
from jetfarm.ingest.tables.xlsx.archive import Archive, Refused
from jetfarm.ingest.tables.xlsx.strings import SharedStrings, unescaped

_TRUE = ("1", "true")


@dataclass(frozen=True, slots=True)
class Sheet:
    name: str
    part: str
    hidden: bool


@dataclass(frozen=True, slots=True)
class Workbook:
    sheets: list[Sheet]
    formats: dict[str, numbers.Format]  # by the index of a cell's style, as the sheet spells it
    strings: SharedStrings
    uncalculated: bool  # saved by a program that leaves formulas for the next spreadsheet to work out


def load(archive: Archive) -> Workbook:
    main = _main_part(archive)
    links = _links(archive, main)
    listed, settings, calculation = archive.elements(main, "sheets/sheet", "workbook/workbookPr", "workbook/calcPr")
    sheets = [
        Sheet(unescaped(sheet.get("name", "")), link[1], sheet.get("state", "visible") != "visible")
        for sheet in listed
        if (link := links.get(sheet.get("id", ""))) and link[0] == "worksheet"
    ]
    if not sheets:
        raise Refused("the file has no worksheet. Save the table as xlsx or CSV.")
    parts = {kind: part for kind, part in links.values() if part in archive}
    strings = SharedStrings()
    if "sharedStrings" in parts:
        strings.load(archive, parts["sharedStrings"])
    from_1904 = any(each.get("date1904") in _TRUE for each in settings)
    formats = _formats(archive, parts["styles"], from_1904) if "styles" in parts else {}
    return Workbook(sheets, formats, strings, any(each.get("fullCalcOnLoad") in _TRUE for each in calculation))


def _main_part(archive: Archive) -> str:
    if "mimetype" in archive and "content.xml" in archive:
        raise Refused("this is an OpenDocument file. Save it as xlsx or CSV.")
    main = dict(_links(archive, "").values()).get("officeDocument", "xl/workbook.xml")
    if main.endswith(".bin"):
        raise Refused("this is a binary workbook (.xlsb). Save it as xlsx or CSV.")
    if main not in archive:
        raise Refused("this is a zip archive with no workbook in it. Unpack it, or save the table as xlsx or CSV.")
    return main


def _links(archive: Archive, part: str) -> dict[str, tuple[str, str]]:
    """By id, the kind and the path of each part that this one points to."""
    folder, name = posixpath.split(part)
    listing = posixpath.join(folder, "_rels", f"{name}.rels")
    links = {}
    for link in archive.elements(listing, "Relationships/Relationship")[0] if listing in archive else ():
        path = posixpath.normpath(posixpath.join(folder, unquote(link.get("Target", "")).replace("\\", "/")))
        links[link.get("Id", "")] = (link.get("Type", "").rpartition("/")[2], path.lstrip("/"))
    return links


def _formats(archive: Archive, part: str, from_1904: bool) -> dict[str, numbers.Format]:
    declared, styles = archive.elements(part, "numFmts/numFmt", "cellXfs/xf")
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in declared}
    ids = [style.get("numFmtId", "0") for style in styles]
    by_id = {each: numbers.format_of(codes.get(each) or _built_in(each), from_1904) for each in set(ids)}
    return {str(index): by_id[each] for index, each in enumerate(ids)}


def _built_in(format_id: str) -> int:
    return int(format_id) if len(format_id) <= 2 and format_id.isdecimal() else numbers.GENERAL
