import random

import pytest

from jetfarm.cli.dry_run.sampling import Sampler

JOBS = 100_000
SIZES = {
    "even": lambda rng, at: 200,
    "growing": lambda rng, at: 100 + at // 20,
    "in a pattern": lambda rng, at: 5000 if at % 10 == 0 else 100,
    "a few huge": lambda rng, at: 1_000_000 if rng.random() < 0.0003 else 200,
    "a giant first": lambda rng, at: 200 if at else 16_000_000,
}


@pytest.mark.parametrize("name", SIZES)
def test_a_small_sample_gives_the_total_and_the_count(name):
    rng, sampler = random.Random(1), Sampler(JOBS, 100_000)
    sizes = [SIZES[name](rng, at) for at in range(JOBS)]
    weights = [sampler.weight(size) for size in sizes]
    assert sum(map(bool, weights)) < 4000
    assert sum(weights) == pytest.approx(JOBS, rel=0.03)
    assert sum(weight * size for weight, size in zip(weights, sizes, strict=True)) == pytest.approx(
        sum(sizes), rel=0.03
    )


def test_a_run_of_a_thousand_jobs_is_counted_whole_however_long_they_are():
    sampler = Sampler(1000, 10)
    assert {sampler.weight(10**6 if at % 2 else 100) for at in range(1000)} == {1}
