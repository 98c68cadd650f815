"""The rows of a JSON object that is a whole table, as pandas' `to_json` and `to_dict` lay one out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec

from jetfarm.ingest.tables.rows import folded

Cells = Mapping[str, object]
T = TypeVar("T")

_as_objects = msgspec.json.Decoder(dict[str, msgspec.Raw])
_as_lists = msgspec.json.Decoder(list[msgspec.Raw])


def rows_of(members: Cells, wanted: Sequence[str]) -> Iterator[Cells] | None:
    """None for an object that is one row."""
    if not members:
        return None
    if members.keys() - {"index"} == {"columns", "data"} and (split := _split(members)) is not None:
        return split
    if (lists := _each(members, _as_lists)) is not None:
        if len({len(cells) for cells in lists.values()}) > 1:
            return None
        return (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
    if (objects := _each(members, _as_objects)) is None:
        return None
    inner = dict.fromkeys(key for cells in objects.values() for key in cells)
    if _are_columns(objects, inner, wanted):
        rows = ({column: cells[key] for column, cells in objects.items() if key in cells} for key in inner)
        return _labelled(inner, rows, objects)
    return _labelled(objects, iter(objects.values()), inner)


def _each(members: Cells, decoder: "msgspec.json.Decoder[T]") -> dict[str, T] | None:
    try:
        return {name: decoder.decode(cell) for name, cell in members.items() if isinstance(cell, msgspec.Raw)}
    except msgspec.DecodeError:
        return None


def _split(members: Cells) -> Iterator[Cells] | None:
    lists = _each(members, _as_lists)
    if lists is None or not all(bytes(cells).startswith(b"[") for cells in lists["data"]):
        return None
    columns = [_name(column) for column in lists["columns"]]
    if len(set(columns)) < len(columns) or any(len(_as_lists.decode(row)) != len(columns) for row in lists["data"]):
        return None
    rows = (dict(zip(columns, _as_lists.decode(row), strict=True)) for row in lists["data"])
    labels = [_name(label) for label in lists.get("index", ())]
    return _labelled(labels, rows, columns) if len(labels) == len(lists["data"]) else rows


def _name(cell: msgspec.Raw) -> str:
    try:
        return msgspec.json.decode(cell, type=str)
    except msgspec.DecodeError:
        return bytes(cell).decode()


def _are_columns(outer: Collection[str], inner: Collection[str], wanted: Sequence[str]) -> bool:
    asked = set(map(folded, wanted))
    outside, inside = (len(asked.intersection(map(folded, keys))) for keys in (outer, inner))
    return outside > inside if outside != inside else not all(map(str.isdigit, outer))


def _labelled(labels: Collection[str], rows: Iterator[Cells], columns: Collection[str]) -> Iterator[Cells]:
    """An index that does more than count from 0 is kept, as a column."""
    if all(label == str(number) for number, label in enumerate(labels)):
        return rows
    name = "index"
    while name in columns:
        name += "_"
    return ({name: label, **cells} for label, cells in zip(labels, rows, strict=True))
