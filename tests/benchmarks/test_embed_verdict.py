import math

import pytest

from benchmarks.embed import Record


@pytest.mark.parametrize(
    ("farm_s", "difference", "misses"),
    [([5, 6, 20], 1e-6, []), ([5, 8, 8], 1e-6, ["speed"]), ([5], 1e-3, ["agreement"]), ([5], math.nan, ["agreement"])],
)
def test_the_farms_median_must_beat_that_of_the_peers_best_batch_size(farm_s, difference, misses):
    record = Record("cpu", 2, "m", "float32", 100, farm_s, farm_s, {32: [9, 9, 1], 64: [7, 7, 30]}, difference)
    assert record.misses() == misses
    assert ("Missed" in record.report()) == bool(misses)
