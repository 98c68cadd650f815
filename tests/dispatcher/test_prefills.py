"""Which prefill worker a ticket names, and when none."""

from random import Random

import msgspec
import pytest

from jetfarm.dispatcher.scaling.speed import Speed
from jetfarm.protocol.fleet import Fleet, Receipt
from tests.dispatcher.planning import _changed, config, entry, lease, let_go, planner_with, seqs, serials


def prefill(worker="p", **fields):
    return lease(worker, **{"role": "prefill", "edition": "e", "kv_layout": "l"} | fields)


def decode(worker="d", **fields):
    return lease(worker, **{"role": "decode", "edition": "e", "kv_layout": "l"} | fields)


def long(seq, tokens=1000, start="", **fields):
    return entry(seq, start + f"{seq:04}" * tokens, **fields)


def named(planner, now_s=0):
    """Let the workers accept what is planned. Returns the prefill worker that each job was sent with."""
    found = {}
    while batches := planner.plan(now_s) + planner.plan(now_s + 0.1):
        for worker, batch in batches:
            old = planner.seats[worker].lease
            found |= {ticket.seq: ticket.prefill for ticket in batch.tickets}
            awaiting = old.awaiting + [ticket.seq for ticket in batch.tickets if ticket.prefill]
            planner.answered(worker, batch, Receipt(True, _changed(old, batch.tickets, 1, awaiting=awaiting)), now_s)
    return found


def renew(planner, worker="d", now_s=0, **fields):
    planner.hear(msgspec.structs.replace(planner.seats[worker].lease, serial=next(serials), **fields), now_s)


def test_only_a_long_prompt_that_generates_is_handed_over():
    jobs = [long(1), long(2, 100), long(3, kind="score"), long(4, parameters={"echo": True, "logprobs": 1})]
    planner = planner_with(jobs, prefill(), decode(kinds=("completion", "score")), handover_tokens=128)
    assert named(planner) == {1: "p", 2: "", 3: "", 4: ""}
    planner.configure(config(handover_tokens=64))
    planner.add(long(5, 100))
    assert named(planner) == {5: "p"}


@pytest.mark.parametrize(
    "other",
    [{"edition": "x"}, {"kv_layout": "x"}, {"model": "x"}, {"state": "draining"}, {"context_tokens": 512}],
    ids=lambda other: next(iter(other)),
)
def test_the_decoder_computes_a_prompt_that_no_prefill_worker_suits(other):
    assert named(planner_with([long(1)], prefill(**other), decode())) == {1: ""}


def test_a_mixed_worker_computes_its_own_prompts():
    assert named(planner_with([long(1)], prefill(), decode(role="both"))) == {1: ""}


def test_a_prefill_worker_gets_no_job_and_is_named_as_the_reason():
    planner = planner_with([long(1)], prefill())
    assert (planner.plan(0), planner.seats) == ([], {})
    assert "`--role decode`" in Fleet(["d"], [prefill()]).why_waiting("m", "t")
    assert Fleet(["d"], [decode()], [prefill(state="failed")]).why_waiting("m", "t") == ""
    assert "stopped: broken" in Fleet(["d"], [prefill()], [decode(state="failed", reason="broken")]).why_waiting(
        "m", "t"
    )


def test_what_the_decoder_holds_counts_as_short_but_not_while_it_is_on_its_way():
    shared = "abcd" * 1024
    planner = planner_with([long(1, 10, shared), long(2, 10, shared)], prefill(), decode())
    assert named(planner) == {1: "p", 2: "p"}
    renew(planner, awaiting=[])
    planner.add(long(3, 1000, shared))
    planner.add(long(4, 10, shared))
    planner.add(long(5, 10, shared, tenant="other"))
    assert named(planner) == {3: "p", 4: "", 5: "p"}


def test_a_job_that_waited_in_line_or_was_refused_is_still_handed_over():
    planner = planner_with([long(1)], prefill(), decode(free_tokens=10, held=[9]))
    assert named(planner) == {}
    renew(planner, free_tokens=100_000, free_slots=100, held=[])
    ((_, batch),) = planner.plan(0)
    assert batch.tickets[0].prefill == "p"
    planner.answered("d", batch, Receipt(False, decode()), 0)
    assert named(planner) == {1: "p"}


def test_prompts_go_by_load_speed_and_prefix():
    workers = prefill("slow", tokens_per_s=100), prefill("fast", tokens_per_s=300), decode()
    assert sorted(named(planner_with(map(long, range(1, 13)), *workers)).values()) == ["fast"] * 10 + ["slow"] * 2
    shared = {name: name * 4096 for name in "ab"}
    jobs = [long(seq, 10, shared["ab"[seq % 2]]) for seq in range(1, 7)]
    found = named(planner_with(jobs, prefill("p"), prefill("q"), decode()))
    assert found[1] == found[3] == found[5] != found[2] == found[4] == found[6]


@pytest.mark.parametrize("room", [{"slots": 2}, {"kv_tokens": 2500}])
def test_a_decoder_with_no_streams_computes_what_the_lease_has_no_room_for(room):
    planner = planner_with(map(long, (1, 2, 3)), prefill(**room), decode())
    assert named(planner) == {1: "p", 2: "p", 3: ""}
    renew(planner, awaiting=[2])
    planner.add(long(4))
    assert named(planner) == {4: "p"}


def test_room_that_another_dispatcher_took_is_respected():
    assert named(planner_with([long(1)], prefill(free_tokens=500), decode())) == {1: ""}


def full_beside_a_stream(**offer):
    planner = planner_with([long(1, stream=True)], prefill(slots=1), decode(**offer))
    assert named(planner) == {1: "p"}
    return planner


def test_beside_streams_a_prompt_waits_for_room_and_holds_up_no_other_queue():
    planner = full_beside_a_stream()
    for job in (long(2), long(3), entry(4, tenant="other"), long(5, priority="interactive")):
        planner.add(job)
    assert named(planner) == {4: "", 5: "p"}
    renew(planner, awaiting=[])
    assert named(planner) == {2: "p"}
    planner.tick(0, 61)
    assert named(planner) == {3: ""}


def test_a_prompt_in_a_workers_line_waits_too_until_the_prefill_worker_lapses():
    planner = full_beside_a_stream(free_tokens=1200)
    planner.add(long(2))
    assert named(planner) == {}
    renew(planner, now_s=4, free_tokens=50_000)
    assert named(planner, 4) == {}
    assert [each.worker for each in planner.expire(6)] == ["p"]
    assert named(planner, 6) == {2: ""}
    assert planner.returned == []


def test_a_lost_decoder_frees_its_prompts_room_and_a_suspect_runs_without_a_hand_over():
    planner = planner_with([], prefill(slots=1, ttl_s=99))
    for worker, expected in (("a", "p"), ("b", "p"), ("c", "")):
        planner.hear(decode(worker), 0)
        planner.add(long(1))
        assert named(planner) == {1: expected}
        assert [each.worker for each in planner.expire(6)] == [worker]


def test_a_decoders_speed_includes_the_prompts_computed_for_it():
    speed = Speed()
    for seconds in (0, 10):
        decoder = decode(running=1, busy_s=seconds, decode_tokens=50 * seconds)
        speed.observe([decoder], 1, jobs_wait=True, prefills=[prefill(prefill_tokens=7 + 400 * seconds)])
    assert speed.tokens_per_s == 450


def test_a_refused_job_counts_once_though_another_dispatcher_has_sent_it_too():
    planner = planner_with([long(1)], prefill(slots=2), decode("a"))
    ((_, batch),) = planner.plan(0)
    renew(planner, "a", held=[1], awaiting=[1], state="draining")
    planner.answered("a", batch, Receipt(False, planner.seats["a"].lease), 0)
    planner.hear(decode("b"), 0)
    planner.add(long(2))
    assert named(planner) == {1: "p", 2: "p"}
    assert len(planner.expire(6)) == 3


@pytest.mark.parametrize("seed", range(8))
def test_no_run_of_faults_leaks_a_prefill_workers_room(seed):
    rng, planner, flights = Random(seed), planner_with([]), []
    for seq in range(1, 200):
        worker, partner = rng.choice("abc"), rng.choice("pq")
        seat = planner.seats.get(worker)
        priority = rng.choice(("interactive", "standard", "bulk"))
        planner.add(long(seq, 300, rng.choice("xy") * 2048, priority=priority, stream=rng.random() < 0.3))
        planner.hear(prefill(partner, slots=6, state=rng.choice(["serving"] * 8 + ["draining", "stopped"])), 0)
        flights += planner.plan(seq)
        if flights:
            to, batch = flights.pop(rng.randrange(len(flights)))
            if planner.in_flight(to, batch):
                old, sent = planner.seats[to].lease, seqs(batch)
                taken = _changed(old, batch.tickets, 1, awaiting=old.awaiting + sent)
                # A refusal may list the jobs too, if another dispatcher was first to send them.
                accepted = rng.random() < 0.7
                planner.answered(to, batch, Receipt(accepted, taken if accepted else rng.choice((taken, old))), 0)
        if not seat:
            planner.hear(decode(worker), 0)
        elif (draw := rng.random()) < 0.1:
            renew(planner, worker, **rng.choice(({"state": "failed"}, {"epoch": seq, "held": [], "awaiting": []})))
        elif draw < 0.5:
            renew(planner, worker, awaiting=seat.lease.awaiting[rng.randrange(4) :])
        elif draw < 0.9:
            let_go(planner, worker, rng.randrange(6))
        elif draw < 0.95:
            planner.configure(config())
        else:
            planner.resign(lambda _: False)
    planner.hear(prefill("p", slots=6, ttl_s=99), 0)
    planner.expire(6)
    planner.resign(lambda _: False)
    planner.hear(decode(), 6)
    for seq in range(1000, 1007):
        planner.add(long(seq))
    assert list(named(planner, 6).values()) == ["p"] * 6 + [""]
