import random
from array import array

from jetfarm.workers.engines.torch.speculation import suffixes
from jetfarm.workers.engines.torch.speculation.guess import Source
from jetfarm.workers.engines.torch.speculation.suffixes import History, SuffixDrafter, SuffixIndex


def guess(tokens, limit=4, history=None, tenant="t"):
    return SuffixDrafter(tenant, array("i", tokens), History() if history is None else history).guess(limit)


def test_the_longest_earlier_match_gives_the_guess():
    assert guess([1, 2, 3, 10, 11, 12, 13, 9, 2, 3, 20, 1, 2, 3]).tokens == (10, 11, 12, 13)


def test_equal_matches_vote_and_are_less_sure_where_they_differ():
    found = guess([1, 2, 5, 6, 90, 1, 2, 5, 6, 91, 1, 2, 5, 7, 92, 1, 2], limit=2)
    alone = guess([1, 2, 5, 6, 90, 1, 2], limit=2)
    assert found.tokens == alone.tokens == (5, 6)
    assert (found.grades[0], found.grades[1] + 1) == alone.grades


def test_a_short_loop_is_guessed_to_go_on_up_to_the_longest_guess():
    assert guess([9, 1, 2, 1, 2], limit=999).tokens == (1, 2) * (suffixes.LONGEST_GUESS // 2)


def test_there_is_no_guess_without_a_repeat():
    assert guess([5]) is None
    assert guess([7 + 2048, 1, 7 + 65536, 2, 7]) is None  # their low bits repeat


def test_a_growing_text_always_gets_a_continuation_of_a_longest_match():
    rng, tokens = random.Random(0), array("i", [0])
    drafter = SuffixDrafter("t", tokens, History())
    for _ in range(150):
        tokens.extend(rng.choices(range(12), k=rng.choice([1, 1, 3, 40])))
        text, found = bytes(tokens.tolist()), drafter.guess(1)
        longest = max(size for size in range(20) if text[len(text) - size :] in text[:-1])
        assert text[len(text) - longest :] + bytes(found.tokens) in text if longest else found is None


def test_a_name_that_was_changed_once_is_doubted_the_next_time():
    source = [*range(10, 30), 1, 2, *range(30, 50), 1, 2, *range(50, 70)]
    tokens = array("i", source + source[:15])
    drafter = SuffixDrafter("t", tokens, History())
    assert 0 not in drafter.guess(32).grades
    tokens.extend([*source[15:21], 3, *source[22:35]])
    found = drafter.guess(32)
    assert [token for token, grade in zip(found.tokens, found.grades, strict=True) if grade == 0] == [2]


def test_earlier_answers_serve_their_own_tenant_alone_and_end_where_they_did():
    history = History()
    history.add("a", array("i", [90, 91, 1, 2, 3]), prompt_tokens=2)
    history.add("a", array("i", [92, 93, 4, 5, 6]), prompt_tokens=2)
    found = guess([80, 91], limit=9, history=history, tenant="a")
    assert (found.source, found.tokens) == (Source.EARLIER, (1, 2, 3))
    assert guess([80, 91], history=history, tenant="b") is None
    assert guess([80, 3], history=history, tenant="a") is None


def test_a_huge_text_is_indexed_only_when_searched_and_only_at_its_end():
    size = 3 * suffixes.INDEXED_TOKENS
    index = SuffixIndex(array("i", range(size)))
    assert len(index) == 0
    assert size - 5 in index.near(array("i", range(size - 9, size - 5)))
    assert 9 not in index.near(array("i", range(5, 9)))
    assert len(index) <= suffixes.INDEXED_TOKENS


def test_the_history_is_bounded_for_a_tenant_in_all_and_in_tenants():
    history, long = History(), array("i", random.Random(0).choices(range(50_000), k=50_000))
    for _ in range(9):
        history.add("busy", long, 0)
    assert len(history.of("busy").text) == history.tokens <= suffixes.INDEXED_TOKENS
    assert guess(long[7:9], history=history, tenant="busy").tokens == tuple(long[9:13])

    for number in range(60):
        history.add(f"large-{number}", long, 0)
    assert history.tokens <= suffixes.HISTORY_TOKENS
    assert (history.of("busy"), len(history.of("large-59").text)) == (None, 50_001)

    for number in range(2 * suffixes.HISTORY_TENANTS):
        history.add(f"small-{number}", long[:9], 0)
    assert (len(history), history.tokens) == (suffixes.HISTORY_TENANTS, 10 * suffixes.HISTORY_TENANTS)
