import math
import random

import pytest

from jetfarm.ingest.compare.statistics import Histogram, chance_of_split


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (1, 0), (0, 6), (3, 3), (4, 3), (2, 10), (1100, 1000)])
def test_the_chance_of_a_split_is_the_binomial_tail_on_both_sides(wins, losses):
    tosses, gap = wins + losses, abs(wins - losses)
    ways = sum(math.comb(tosses, heads) for heads in range(tosses + 1) if abs(2 * heads - tosses) >= gap)
    assert chance_of_split(wins, losses) == pytest.approx(ways / 2**tosses)


def test_percentiles_are_right_to_three_digits_and_the_rest_exactly():
    rng, histogram = random.Random(0), Histogram()
    assert histogram.spread() is None
    values = [rng.lognormvariate(0, 5) for _ in range(1000)]
    for value in values:
        histogram.add(value)
    spread, values = histogram.spread(), sorted(values)
    expected = [values[rank - 1] for rank in (100, 500, 900, 990)]
    assert [spread.p10, spread.p50, spread.p90, spread.p99] == [float(f"{value:.3g}") for value in expected]
    assert (spread.smallest, spread.largest, spread.mean) == (values[0], values[-1], pytest.approx(sum(values) / 1000))


def test_rounding_puts_no_percentile_beyond_the_largest_value():
    histogram = Histogram()
    histogram.add(1.239)
    assert histogram.spread().p99 == 1.239
