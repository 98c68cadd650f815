import random

import pytest

from jetfarm.workers.engines.torch.speculation.chances import Form
from jetfarm.workers.engines.torch.speculation.controller import Controller, Prospect
from jetfarm.workers.engines.torch.speculation.costs import CostCurve
from jetfarm.workers.engines.torch.speculation.guess import Guess, Source

SURE = Guess(Source.OWN, (1,) * 32, (15,) * 32)
FAIR = Guess(Source.OWN, (1,) * 32, (7,) * 32)


def curve(seconds):
    return CostCurve({rows: seconds(rows) for rows in (1, 2, 4, 6, 7, 12, 13, 18, 24, 48)})


def tiled(rows):
    return 0.12 * -(-rows // 6)


def knee(at):
    return lambda rows: 0.1 * max(1, rows / at)


def lengths(controller, guess, streams=1, temperature=0, spare_rows=999):
    terms = controller.terms(streams, streams, spare_rows)
    if terms is None:
        return [0] * streams
    return controller.lengths(terms, [controller.rate(terms, Form(temperature), guess)] * streams)


def with_model(pass_s=0.005):
    return Controller(curve(knee(8)), curve(lambda rows: pass_s * max(1, rows / 8)))


def test_a_sure_guess_gets_a_long_draft_and_a_fair_one_the_rows_that_are_free():
    controller = Controller(curve(tiled))
    assert lengths(controller, SURE)[0] >= 16
    assert lengths(controller, FAIR) == [5]


def test_a_fuller_batch_gets_shorter_drafts_and_a_full_one_no_terms():
    controller = Controller(curve(knee(24)))
    alone, few, several = (lengths(controller, FAIR, streams)[0] for streams in (1, 6, 12))
    assert alone > few > several > 0
    assert controller.terms(24, 24, 999) is controller.terms(128, 128, 999) is None


def test_the_likeliest_tokens_get_the_rows_that_there_are():
    controller = Controller(curve(knee(24)))
    assert controller.lengths(controller.terms(2, 2, 3), [[0.6, 0.3], [0.9, 0.8, 0.5]]) == [1, 2]


def test_drafting_stops_after_misses_and_returns_after_hits_at_that_temperature_alone():
    controller, seen = Controller(curve(lambda rows: 0.1 + 0.03 * rows)), []
    for produced in ([0], [1]):
        for _ in range(200):
            controller.chances.observe(Form(1.5), FAIR, produced)
        seen.append((lengths(controller, FAIR, temperature=1.5)[0] > 0, lengths(controller, FAIR)[0] > 0))
    assert seen == [(False, True), (True, True)]


def test_tokens_behind_a_wrong_one_teach_nothing():
    first, second = (Controller(curve(tiled)).chances for _ in range(2))
    first.observe(Form(0), FAIR, [0])
    second.observe(Form(0), FAIR, [0, 1, 1])
    assert list(first.of(Form(0), FAIR)) == list(second.of(Form(0), FAIR))


@pytest.mark.parametrize(
    ("believed", "true", "wanted"),
    [(knee(24), 1, range(2)), (lambda rows: 0.1 if rows == 1 else 0.2, 24, range(8, 33))],
    ids=["too cheap", "too dear"],
)
def test_a_wrong_first_measure_of_the_rows_is_put_right_by_the_steps_that_it_leads_to(believed, true, wanted):
    controller, rng = Controller(curve(believed)), random.Random(0)
    for _ in range(600):
        drafted = lengths(controller, FAIR)[0] * rng.randrange(2)
        controller.observe_step(1 + drafted, drafted, 0, knee(true)(1 + drafted) * rng.uniform(0.95, 1.05), 0)
    assert lengths(controller, FAIR)[0] in wanted
    assert controller.steps.seconds(2) / controller.steps.seconds(1) == pytest.approx(knee(true)(2) / 0.1, rel=0.35)


def test_a_slower_machine_changes_the_level_of_the_costs_and_not_their_shape():
    costs = curve(tiled)
    for _ in range(20):
        costs.observe(6, 3 * tiled(6))
    assert [costs.seconds(rows) for rows in (1, 6, 12)] == pytest.approx([0.36, 0.36, 0.72], rel=0.1)


def test_one_stalled_step_barely_moves_the_costs():
    costs = curve(tiled)
    costs.observe(1, 60)
    assert costs.seconds(1) < 1.2 * tiled(1)


@pytest.mark.parametrize(
    ("prospect", "chosen"),
    [
        (Prospect(0.7, 12), True),
        (Prospect(0.03, 12), False),
        (Prospect(0.7, 12, rival=[0.99] * 7), False),
        (Prospect(0.7, 12, rival=[0.3]), True),
        (Prospect(0.7, 12, lag=4000, horizon=10), False),
        (Prospect(0.7, 12, lag=4000, horizon=500), True),
        (Prospect(0.7, 12, reached=0.03), False),
    ],
    ids=["likely", "unlikely", "sure index", "weak index", "far behind", "far behind, long to go", "lost confidence"],
)
def test_the_draft_model_runs_where_it_beats_the_index_and_repays_catching_up(prospect, chosen):
    controller = with_model()
    assert bool(controller.choose(controller.terms(1, 1, 99), len(prospect.rival), [prospect])) == chosen


def test_a_draft_model_as_slow_as_the_model_never_runs():
    controller = with_model(pass_s=0.1)
    terms = controller.terms(1, 1, 99)
    assert not controller.could_model_pay(terms, 0.95)
    assert controller.choose(terms, 0, [Prospect(0.95, 12)]) == []


def test_a_failing_draft_model_costs_little_and_is_back_once_it_would_pay():
    controller, guess = with_model(pass_s=0.03), Guess(Source.MODEL, (1,), (5,))

    def share_of_steps(right):
        runs = 0
        for form in (form for _ in range(30) for form in [Form(0)] * 100):
            terms = controller.terms(1, 1, 99)
            ran = bool(controller.choose(terms, 0, [Prospect(controller.chances.unseen(form), 1)]))
            if ran:
                controller.chances.observe(form, guess, [int(right)])
            controller.observe_model(terms, [form], 0.03 * ran, ran and right)
            runs += ran
        return runs / 3000

    assert share_of_steps(right=False) * 0.03 / 0.1 < 0.015
    assert share_of_steps(right=True) > 0.8
