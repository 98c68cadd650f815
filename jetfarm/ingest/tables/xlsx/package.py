"""The parts that make a sheet's rows a workbook."""

import shutil
import zipfile
from io import BufferedIOBase
from typing import BinaryIO

from jetfarm.ingest.tables.xlsx.numbers import Code
from jetfarm.ingest.tables.xlsx.sheet import letters

HEADING_STYLE = ' s="1"'
QUOTED_STYLE = ' s="2"'  # as if typed after an apostrophe, so that it stays text even when the cell is edited

_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main"'
_LINK_TYPES = f"{_SCHEMAS}/officeDocument/2006/relationships"
_CONTENT_TYPES = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_FIRST_OWN_FORMAT = 164
_ZIP64_FROM_BYTES = 2_000_000_000  # older spreadsheets refuse zip64, so it is used only where it must be
_IN_ATTRIBUTE = {ord(each): f"&#{ord(each)};" for each in '&<>"\t\r\n'}
_STYLE = '<xf numFmtId="{}" fontId="{}" fillId="0" borderId="0" xfId="0"{}/>'


class Styles(dict[Code, str]):
    """The attribute that gives a cell each number format."""

    def __missing__(self, code: Code) -> str:
        attribute = self[code] = f' s="{len(self) + 3}"'
        return attribute

    def xml(self) -> str:
        ids = {code: code if isinstance(code, int) else _FIRST_OWN_FORMAT + index for index, code in enumerate(self)}
        own = [
            f'<numFmt numFmtId="{number}" formatCode="{code.translate(_IN_ATTRIBUTE)}"/>'
            for code, number in ids.items()
            if isinstance(code, str)
        ]
        styles = [_STYLE.format(0, 0, ""), _STYLE.format(0, 1, ' applyFont="1"')]
        styles.append(_STYLE.format(0, 0, ' quotePrefix="1"'))
        styles += [_STYLE.format(number, 0, ' applyNumberFormat="1"') for number in ids.values()]
        font = '<sz val="11"/><name val="Calibri"/>'
        return (
            f"<styleSheet {_MAIN}>"
            + (f'<numFmts count="{len(own)}">{"".join(own)}</numFmts>' if own else "")
            + f'<fonts count="2"><font>{font}</font><font><b/>{font}</font></fonts>'
            '<fills count="2"><fill><patternFill patternType="none"/></fill>'
            '<fill><patternFill patternType="gray125"/></fill></fills>'
            '<borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>'
            '<cellStyleXfs count="1"><xf numFmtId="0" fontId="0" fillId="0" borderId="0"/></cellStyleXfs>'
            f'<cellXfs count="{len(styles)}">{"".join(styles)}</cellXfs>'
            '<cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>'
        )


def write(
    file: BinaryIO, styles: Styles, header: str, body: BufferedIOBase, *, body_bytes: int, rows: int, columns: int
) -> None:
    """`header` and `body` are rows as XML. The parts carry no time, so the same rows make the same file."""
    opening = (
        f'{_DECLARATION}<worksheet {_MAIN}><dimension ref="A1:{letters(columns - 1)}{rows}"/>'
        '<sheetViews><sheetView workbookViewId="0">'
        '<pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/></sheetView></sheetViews>'
        f'<cols><col min="1" max="{columns}" width="21" customWidth="1"/></cols><sheetData>{header}'
    ).encode()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive:
        for name, xml in (_FIXED_PARTS | {"xl/styles.xml": styles.xml()}).items():
            with archive.open(name, "w") as part:
                part.write((_DECLARATION + xml).encode())
        large = len(opening) + body_bytes > _ZIP64_FROM_BYTES
        with archive.open("xl/worksheets/sheet1.xml", "w", force_zip64=large) as part:
            part.write(opening)
            shutil.copyfileobj(body, part, 1 << 20)
            part.write(b"</sheetData></worksheet>")


def _links(**targets: str) -> str:
    links = (
        f'<Relationship Id="rId{number}" Type="{_LINK_TYPES}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(targets.items(), 1)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{"".join(links)}</Relationships>'


_FIXED_PARTS = {
    "[Content_Types].xml": (
        f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        '<Default Extension="xml" ContentType="application/xml"/>'
        f'<Override PartName="/xl/workbook.xml" ContentType="{_CONTENT_TYPES}.sheet.main+xml"/>'
        f'<Override PartName="/xl/worksheets/sheet1.xml" ContentType="{_CONTENT_TYPES}.worksheet+xml"/>'
        f'<Override PartName="/xl/styles.xml" ContentType="{_CONTENT_TYPES}.styles+xml"/></Types>'
    ),
    "_rels/.rels": _links(officeDocument="xl/workbook.xml"),
    "xl/workbook.xml": (
        f'<workbook {_MAIN} xmlns:r="{_LINK_TYPES}"><bookViews><workbookView/></bookViews>'
        '<sheets><sheet name="Sheet1" sheetId="1" r:id="rId1"/></sheets></workbook>'
    ),
    "xl/_rels/workbook.xml.rels": _links(worksheet="worksheets/sheet1.xml", styles="styles.xml"),
}
