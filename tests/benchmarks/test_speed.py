import contextlib
import math
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.answers import Answers
from benchmarks.farm_side import Effort, FarmRun
from benchmarks.harness import write_record
from benchmarks.speed import chart, plan, tables, verdicts
from benchmarks.speed.record import Record, Setup, label, load
from benchmarks.speed.trials import Farms, run_trial
from benchmarks.vllm_side import VllmRun
from benchmarks.workloads import Workload
from jetfarm.errors import JetfarmError

SETUP = Setup("a <CPU>", 2, vnni=True, best_dtype="float32", dtype="float32", seed=0)
TEXTS = ["one long answer, and its end"] * 4
RUN = FarmRun(Answers(1, 100, 0, TEXTS), 0, Effort(0.9, {"products": 0.6}, 10, 5), "float32", 1, 700, 10, 900, 1000)


@pytest.fixture
def record():
    """A whole run that meets every target."""
    whole = Record(SETUP, list(plan.PARTS), large_parameters=1000)
    for trial in plan.trials(whole.parts, 1):
        for side in trial.sides:
            whole.farm[label(trial.workload, side)] = [RUN]
            change(whole, trial.workload, side, seconds={"off": 3, "int8": 0.5}.get(side, 1))
            if "passages" in trial.workload:
                change(whole, trial.workload, side, texts=None, scores=[[-100.0], [-100.0]])
                whole.scored_tokens[trial.workload] = 100
    for name, workloads in plan.sessions(whole.parts).items():
        whole.vllm[name] = VllmRun({}, 30, dict.fromkeys(workloads, Answers(9, 100, 0, TEXTS)))
    assert verdicts.all_met(whole)
    return whole


def change(record, workload, side, run=None, **answers):
    [old] = record.runs(workload, side)
    record.farm[label(workload, side)] = [replace(old, answers=replace(old.answers, **answers), **(run or {}))]


@pytest.mark.parametrize(
    ("workload", "side", "changes"),
    [
        ("score", "default", {"seconds": 1.2}),
        ("score", "default", {"run": {"failed_rows": 1}}),
        ("classify", "default", {"output_tokens": 90}),
        ("edit", "default", {"seconds": 1.6}),
        ("hot", "draft", {"seconds": 3.1}),
        ("hot", "draft", {"texts": [*TEXTS[1:], "one long answer, and another end"]}),
        ("generate", "int8", {"output_tokens": 60}),  # faster only because it wrote less
        ("passages", "int8", {"scores": [[-100.0], [-100.0 - 100 * math.log(1.021)]]}),
        ("passages", "int8", {"scores": [[-100.0], None]}),
        ("converse", "int4", {"run": {"weight_bytes": 801}}),
        ("converse", "int4", {"run": {"weight_bytes": 0}}),
        ("tenfold", "fixed-cache", {"seconds": 10.1}),
        ("tenfold", "fixed-cache", {"run": {"farm_peak_bytes": 1101}}),
    ],
)
def test_one_bad_figure_fails_the_run(record, workload, side, changes):
    change(record, workload, side, **changes)
    assert not verdicts.all_met(record)


def test_any_lost_measurement_fails_the_run_and_can_still_be_shown(record):
    for name in record.farm:
        holed = replace(record, farm={key: runs for key, runs in record.farm.items() if key != name})
        assert not verdicts.all_met(holed), name
        assert "NOT MEASURED" in tables.markdown(holed)
        ElementTree.fromstring(chart.svg(holed))


@pytest.mark.parametrize("session", plan.SESSIONS)
def test_only_vllms_extras_may_be_missing(record, session):
    del record.vllm[session]
    assert verdicts.all_met(record) == (session in ("suffix", "default-block"))


def test_vllms_faster_mode_is_the_judge_and_one_mode_alone_is_none(record):
    record.vllm["eager"].answers["score"] = Answers(7, 100, 0, TEXTS)
    assert not verdicts.all_met(record)
    del record.vllm["eager"]
    record.skipped.append("eager")
    assert {race.verdict for race in verdicts.against_vllm(record)} == {"reported"}


def test_int8s_speed_is_judged_only_with_vnni(record):
    change(record, "generate", "int8", seconds=1)
    assert not verdicts.all_met(record)
    assert verdicts.all_met(replace(record, setup=replace(SETUP, vnni=False)))


def test_a_later_record_amends_an_earlier_one_of_the_same_setup(record, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    later = Record(
        SETUP, ["score"], vllm={"eager": VllmRun({}, 30, {"score": record.vllm["eager"].answers.pop("score")})}
    )
    write_record(first, record)
    write_record(second, later)
    assert not verdicts.all_met(load([first]))
    assert verdicts.all_met(load([first, second]))
    write_record(second, replace(later, setup=replace(SETUP, seed=1)))
    with pytest.raises(JetfarmError, match="differ"):
        load([first, second])


def test_sides_take_turns_as_a_new_tenant_each_round_and_outlast_one_that_fails():
    turns = []

    class Side:
        def __init__(self, name):
            self.name = name

        def run(self, piece, tenant):
            if self.name == "broken":
                raise JetfarmError("It died.")
            turns.append((self.name, tenant))
            return replace(RUN, answers=Answers(1, 1, 0, [piece.rows[0]["text"]]))

    record, workload = Record(SETUP, []), Workload("edit", "m", [{"text": "x"}, {"text": "y"}], one_at_a_time=True)
    farms = Farms(lambda side: contextlib.nullcontext(Side(side)))
    run_trial(plan.Trial("edit", ("a", "broken", "b"), rounds=2), workload, farms, record)
    assert "".join(name for name, _ in turns) == "abbaabba"
    assert len(set(turns)) == len({tenant for _, tenant in turns}) == 4
    assert [run.answers for run in record.runs("edit", "b")] == [Answers(2, 2, 0, ["x", "y"])] * 2
    assert record.failures == {"edit, broken": "It died."}
