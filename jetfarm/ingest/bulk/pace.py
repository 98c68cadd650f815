"""How many jobs a run may have out. Policy only."""

from typing import NamedTuple

AHEAD_JOBS = 20_000
CHUNK_JOBS = 1024  # each chunk costs the journal a wait for the disk
# Until a job has succeeded, only these go: the first ones, and if all of them fail, a sample from all over the table.
FIRST_JOBS = 256
SAMPLE_JOBS = 32


class Room(NamedTuple):
    jobs: int = 0
    spread: bool = False
    hopeless: bool = False


def room(*, sent: int, waiting: int, due: int, any_succeeded: bool, detach: bool) -> Room:
    """`sent` counts this try's jobs."""
    if detach:
        return Room(CHUNK_JOBS)
    if any_succeeded:
        free = AHEAD_JOBS - waiting
        return Room(min(free, CHUNK_JOBS) if free >= min(CHUNK_JOBS, AHEAD_JOBS // 2, due) else 0)
    if sent < FIRST_JOBS:
        return Room(FIRST_JOBS - sent)
    if waiting:
        return Room()
    left = FIRST_JOBS + SAMPLE_JOBS - sent
    return Room(left, spread=True) if left > 0 else Room(hopeless=True)
