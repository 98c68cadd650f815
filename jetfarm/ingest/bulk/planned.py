"""A run's jobs before any is sent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Order(NamedTuple):
    """What a job asks of the farm. `protocol.bodies.parse_body(kind, fields)` checks it."""

    model: str
    kind: str
    fields: dict[str, object]


class Planned(NamedTuple):
    order: Order
    place: str  # of its first row
    row: int  # that row's number in the table, from 0
    rows: int  # how many rows it answers


@dataclass(frozen=True, slots=True)
class Preview:
    rows: int
    malformed: int  # rows that make no job
    faults: Sequence[str]  # the first few of those, each with its place
    done: int  # rows that an earlier try has answered
    first: Sequence[Planned]  # the table's first few rows
    job_count: int
    jobs: Iterable[Planned]  # those still to run, in the order of sending; to be read once
