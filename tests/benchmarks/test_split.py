"""The split benchmark's verdict."""

import pytest

from benchmarks.split.loads import Live, Speeds
from benchmarks.split.verdict import Side, judge


def side(stall_s, stalls):
    gaps_s = [0.01] * (1000 - stalls) + [stall_s] * stalls
    return Side(Live(gaps_s, gaps_s, 1, 1, [], [1]), Speeds(1, 1), Speeds(1, 1), 1, 1, "float32", 0.9)


@pytest.mark.parametrize(
    ("mixed", "split", "met"),
    [((0.2, 11), (0.1, 11), True), ((0.2, 11), (0.101, 11), False), ((9, 10), (0.01, 0), False)],
    ids=["halved", "not quite", "stalls too rare for the p99"],
)
def test_the_split_farm_must_halve_the_p99_gap(mixed, split, met, capsys):
    assert judge(side(*mixed), side(*split)) is met
    assert capsys.readouterr().out.endswith("met\n" if met else "MISSED\n")
