"""Which worker gets a job."""

from collections import Counter

import pytest

from jetfarm.dispatcher.group import ABSENT_S
from tests.dispatcher.planning import entry, hand_over, lease, let_go, planner_with


def two(first=None, second=None, entries=(), **settings):
    return planner_with(entries, lease("a", **first or {}), lease("b", **second or {}), batch_wait_ms=0, **settings)


def place(planner, job, now_s=0):
    planner.add(job)
    return next(iter(hand_over(planner, now_s)), None)


def test_jobs_follow_their_prefix_until_the_load_is_uneven():
    planner = two({"held": range(100, 120)}, {"held": range(200, 220)})
    homes = [place(planner, entry(seq, "xy"[seq % 2] * 1000)) for seq in range(8)]
    assert homes in (list("abababab"), list("babababa"))
    later = Counter(place(planner, entry(seq, "x" * 1000)) for seq in range(10, 70))
    assert min(later["a"], later["b"]) > 10


def test_a_session_stays_with_its_worker_within_a_bound_and_tenants_do_not_share_one():
    planner = two()
    first = place(planner, entry(0, session="s"))
    assert [place(planner, entry(seq, f"turn {seq}", session="s")) for seq in (1, 2, 3)] == [first] * 3
    assert place(planner, entry(4, session="s", tenant="other")) != first
    later = Counter(place(planner, entry(seq, session="s")) for seq in range(10, 110))
    assert min(later["a"], later["b"]) > 20


def test_under_backlog_a_job_waits_for_the_worker_with_its_prefix_while_others_pass():
    planner = two({"slots": 4}, {"slots": 4})
    home = place(planner, entry(0, "x" * 9000))
    other = "ab".replace(home, "")
    for seq in range(1, 8):
        place(planner, entry(seq))
    for job in (entry(8, "x" * 9000), entry(9), entry(10)):
        planner.add(job)
    let_go(planner, other)
    assert hand_over(planner) == {other: [9]}
    let_go(planner, home)
    assert hand_over(planner) == {home: [8]}


def test_no_worker_idles_while_a_job_waits_for_another():
    planner = two({"slots": 1}, {"slots": 1})
    assert {place(planner, entry(seq, "x" * 9000)) for seq in (0, 1)} == {"a", "b"}


def test_a_large_job_waits_for_one_worker_and_the_others_go_on():
    busy = {"held": [90], "free_tokens": 5000}
    planner = two(busy | {"free_tokens": 6000}, busy | {"held": [91]}, [entry(0, max_tokens=7000), entry(1), entry(2)])
    assert hand_over(planner) == {"b": [1, 2]}
    planner.hear(lease("a"), 0)
    assert hand_over(planner) == {"a": [0]}


def test_kinds_and_features_go_only_where_they_are_served_and_hold_up_no_other_job():
    entries = [entry(0, kind="score"), entry(1, parameters={"min_p": 0.1}), entry(2, parameters={"seed": 1}), entry(3)]
    planner = two({"features": ("seed",), "held": [9]}, {"features": ()}, entries)
    assert hand_over(planner) == {"a": [2], "b": [3]}
    assert [each.needs for each in planner.unserved()] == ["score jobs"]
    planner.hear(lease("c", kinds=("score",)), 0)
    assert hand_over(planner) == {"c": [0]}
    assert [each.needs for each in planner.unserved()] == ["`min_p`"]


def test_the_window_grows_only_while_a_worker_has_room_that_its_jobs_cannot_use():
    def room(kind):
        entries = [entry(seq, kind=kind) for seq in range(17)]
        planner = planner_with(entries, lease(slots=1), window_jobs=16)
        hand_over(planner)
        return planner.room(entries[0].lane, 0)

    assert (room("completion"), room("score")) == (0, 8 * 16 - 17)


def test_a_long_context_goes_to_a_worker_that_has_it_and_one_too_long_for_all_to_the_longest():
    planner = two({"context_tokens": 1000}, {"context_tokens": 8000, "held": range(50, 99)})
    assert [place(planner, entry(seq, "x" * chars)) for seq, chars in enumerate((9, 9000, 90_000))] == ["a", "b", "b"]
    assert place(planner, entry(3, max_tokens=1001)) == "b"


def test_a_job_that_proves_too_long_for_its_worker_moves_up_and_waits_for_a_longer_one_to_come_back():
    planner = two({"context_tokens": 1000}, {"context_tokens": 8000, "held": [9]})
    assert place(planner, job := entry(0)) == "a"
    assert job.ticket.roomier
    let_go(planner, "a", returned=[0], outgrown=[0])
    assert planner.returned == [job]
    planner.hear(lease("b", context_tokens=8000, state="stopped"), 0)
    assert place(planner, job := entry(0)) is None
    assert "1,001 tokens" in next(planner.unserved()).needs
    planner.tick(ABSENT_S + 1, 0)
    assert hand_over(planner) == {"a": [0]}
    assert not job.ticket.roomier


def test_a_faster_or_larger_worker_gets_more():
    planner = two(entries=[entry(0), entry(1)])
    hand_over(planner)
    let_go(planner, "a", now_s=1)
    let_go(planner, "b", now_s=3)
    planner.tick(3, 0)
    assert Counter(place(planner, entry(seq), 3) for seq in range(10, 90)) == pytest.approx({"a": 60, "b": 20}, abs=1)
    planner = two({"slots": 300})
    assert Counter(place(planner, entry(seq)) for seq in range(80)) == pytest.approx({"a": 60, "b": 20}, abs=1)


def test_a_worker_that_was_slow_only_for_its_crowd_gets_its_share():
    planner = planner_with([entry(seq) for seq in range(40)], lease("a"), batch_wait_ms=0)
    hand_over(planner)
    planner.hear(lease("b"), 0)
    assert place(planner, entry(40)) == "b"
    let_go(planner, "b", now_s=0.5)
    let_go(planner, "a", 40, now_s=4)
    planner.tick(4, 0)
    assert Counter(place(planner, entry(seq), 4) for seq in range(50, 56)) == {"a": 3, "b": 3}


def test_interactive_jobs_prefer_the_lowest_latency_until_it_is_crowded():
    planner = two({"latency_s": 0.5}, {"latency_s": 0.1, "held": range(100, 140)})
    homes = [place(planner, entry(seq, priority="interactive")) for seq in range(60)]
    assert set(homes[:10]) == {"b"}
    assert "a" in homes
    assert place(planner, entry(99)) == "a"


def test_a_paused_worker_gets_nothing_and_its_returned_jobs_go_back():
    planner = two(second={"held": [9]})
    assert place(planner, job := entry(0)) == "a"
    let_go(planner, "a", returned=[0], state="paused")
    assert planner.returned == [job]
    assert place(planner, entry(0)) == "b"
