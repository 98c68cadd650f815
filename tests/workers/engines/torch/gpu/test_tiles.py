"""The cutting of a step into tiles, which needs no Triton."""

import random

import numpy as np
import pytest

from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.gpu import tiles
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, pages_for
from jetfarm.workers.engines.torch.scheduler import Sequence, Span


def batch_of(*spans):
    """Each span is (shared pages, own tokens before it, rows)."""
    made = []
    for number, (shared, own, rows) in enumerate(spans):
        start = len(shared) * PAGE_TOKENS + own
        sequence = Sequence("t", 0, [0] * (start + rows), start)
        sequence.table.pages = [*shared, *range(1000 * (number + 1), 1000 * (number + 1) + pages_for(own + rows))]
        made.append(Span(sequence, start, start + rows))
    return Batch.of(made, [])


def listed(cut):
    return np.concatenate((cut.narrow, cut.wide)).tolist()


@pytest.mark.parametrize("seed", range(30))
def test_each_query_meets_each_of_its_tokens_once_and_in_its_own_pages(seed):
    rng = random.Random(seed)
    stems = [
        [],
        [*range(9)],
        [*range(20)],
        [*range(20), *range(50, 62)],
        [*range(9), *range(70, 90)],
        [*range(99, 111)],
    ]
    spans = [(rng.choice(stems), rng.randrange(300), rng.choice([1, 1, 1, 4, 70])) for _ in range(rng.randint(1, 14))]
    batch, group = batch_of(*sorted(spans)), rng.choice([1, 3, 4, 24])
    most_parts = (tiles.SHARED_LEVELS + 1) * len(batch.tokens)
    cut = tiles.cut(batch, group, rng.choice([1, 66, 5000]), most_parts)

    own_tables, met = np.repeat(batch.table_starts, batch.counts), {}
    for first, count, table, low, high, part in listed(cut):
        for query in range(first, first + count):
            met.setdefault(query, []).append((low, high, part))
        for row in {first // group, (first + count - 1) // group}:
            pages = slice(low // PAGE_TOKENS, pages_for(high))
            assert batch.tables[table:][pages].tolist() == batch.tables[own_tables[row] :][pages].tolist()
    assert sorted(met) == list(range(len(batch.tokens) * group))
    for query, ranges in met.items():
        lows, highs, parts = zip(*sorted(ranges), strict=True)
        assert lows == (0, *highs[:-1])
        assert highs[-1] > batch.positions[query // group]
        assert sorted(parts) == list(range(cut.parts[query // group]))
    assert cut.parts[cut.parts > 1].sum() <= most_parts
    assert (cut.narrow[:, 1] <= tiles.NARROW).all()
    assert (cut.wide[:, 1] <= tiles.WIDE).all()


def test_a_prefix_is_read_once_for_a_full_tile_of_decodes_and_a_longer_one_likewise():
    short, long = [*range(64)], [*range(128)]
    cut = tiles.cut(batch_of(*[(short, 4, 1)] * 8, *[(long, 4, 1)] * 8), group=4, wanted=1, most_parts=48)
    assert sum(high - low for _, _, _, low, high, _ in listed(cut)) == 128 * PAGE_TOKENS + 16 * 5


def test_a_lone_long_decode_is_split_and_a_full_batch_is_not():
    assert tiles.cut(batch_of(([], 4000, 1)), group=4, wanted=66, most_parts=512).parts.tolist() == [32]
    assert tiles.cut(batch_of(*[([], 4000, 1)] * 128), group=4, wanted=66, most_parts=512).parts.max() == 1


def test_moves_made_at_once_equal_copies_made_in_order():
    copies = [(0, 1, 9), (1, 2, 12), (2, 3, 4), (2, 4, 15)]
    cache = np.arange(5 * PAGE_TOKENS)
    expected = cache.reshape(5, PAGE_TOKENS).copy()
    for source, target, tokens in copies:
        expected[target, :tokens] = expected[source, :tokens]
    sources, targets = tiles.moves(np.array(copies)).T
    cache[targets] = cache[sources]
    assert cache.tolist() == expected.flatten().tolist()
    assert not set(sources) & set(targets)
