from datetime import datetime
from pathlib import Path

import msgspec
import pytest

from jetfarm.config import parse_config
from jetfarm.config.scaling import scaling_of
from jetfarm.dispatcher.planner import Planner
from jetfarm.dispatcher.scaling.scaler import MOST_STRANGERS, QUIET_S, Scaler
from jetfarm.errors import BadInput
from jetfarm.protocol.subjects import Lane
from tests.dispatcher.planning import PROVIDER, entry, hand_over, lease, let_go
from tests.servers import until

SLOW = "[scaling]\ntokens_per_s = 100\nstart_s = 60\n"  # so a usual job, of 100 tokens, takes a worker one second
URL = 'providers.p.url = "https://llm.example.com/v1"\n'


def parse(text):
    return parse_config(Path("farm.toml"), text.encode())


def moment(text):
    return datetime.fromisoformat(text).timestamp()


class Bench:
    """A planner and its scaler, on a clock that the test moves."""

    def __init__(self, text=SLOW, *leases, now_s=1000.0):
        config = parse(text)
        self.planner = Planner(config, "d")
        self.scaler = Scaler(config, self.planner)
        self.stored, self.now_s, self.seq, self.leads, self.paused = {}, now_s, 0, True, False
        self.hear(*leases)
        self.run(QUIET_S + 1)

    def hear(self, *leases):
        for each in leases:
            self.planner.hear(each, self.now_s)

    def submit(self, count, seen=10, model="m", priority="standard", **fields):
        lane = Lane(priority, model, "t")
        self.stored[lane] = self.stored.get(lane, 0) + count
        for _ in range(min(seen, count)):
            self.seq += 1
            self.planner.add(entry(self.seq, model=model, priority=priority, queued_ns=int(self.now_s * 1e9), **fields))

    def cancel_all(self):
        self.planner.remove(lambda _: True)
        self.stored = {}

    def serve(self, count, worker="w", **fields):
        """Jobs come and end between two looks."""
        self.submit(count, count, **fields)
        hand_over(self.planner, self.now_s + 1)
        hand_over(self.planner, self.now_s + 2)
        assert len(let_go(self.planner, worker, count, self.now_s + 2)) == count
        self.stored = {}

    def run(self, seconds=1):
        for _ in range(int(seconds)):
            self.now_s += 1
            self.planner.tick(self.now_s, self.now_s)
            self.scaler.look(self.stored, lambda _: self.leads, self.now_s, self.now_s, paused=self.paused)
        return {scale.model: scale.desired for scale in self.scaler.own()}

    @property
    def scale(self):
        [scale] = self.scaler.known()
        return scale


def test_a_model_sleeps_wakes_for_a_job_and_sleeps_again():
    bench = Bench(SLOW + "[models.m]", lease(model="other"))
    assert bench.run()["m"] == 0
    bench.hear(lease("w2"))
    bench.serve(1, "w2")
    assert bench.run()["m"] == 1
    assert bench.run(590)["m"] == 1
    assert bench.run(20)["m"] == 0
    bench.scaler.wake("m")
    assert bench.run()["m"] == 1


def test_jobs_behind_the_window_count_and_a_longer_deadline_takes_fewer_workers():
    def desired(**fields):
        bench = Bench()
        bench.submit(6000, **fields)
        return bench.run()["m"], bench.scale.backlog_tokens

    # 6,000 seconds of work, in 85% of the time given less the minute to start.
    assert desired(deadline=1004 + 1000) == (8, 600_000)
    assert desired(deadline=1004 + 4000) == (2, 600_000)
    assert desired(priority="bulk") == (12, 600_000)


def test_it_rises_at_once_up_to_the_maximum_and_falls_only_later():
    bench = Bench(SLOW + "max_workers = 7\nmin_workers = 2")
    bench.submit(100_000)
    assert (bench.run(), bench.scale.reason) == ({"m": 7}, "maximum")
    bench.cancel_all()
    assert bench.run(115) == {"m": 7}
    assert bench.run(10) == {"m": 2}


def test_workers_on_their_way_are_not_asked_for_twice():
    bench = Bench()
    bench.submit(6000, deadline=bench.now_s + 300)
    first = bench.run()["m"]
    assert first <= bench.run(55)["m"] <= first + 1


def test_one_large_submission_is_not_taken_for_a_rate():
    bench = Bench()
    bench.submit(6000, priority="bulk")
    assert bench.run() == bench.run(55) == {"m": 12}


def test_interactive_arrivals_get_headroom_and_a_rising_trend_gets_more():
    def desired(rates):
        bench = Bench(SLOW, lease())
        for rate in rates:
            bench.serve(rate, priority="interactive")
            found = bench.run()
        return found["m"]

    assert desired([10] * 260) == 13
    assert desired([5] * 210 + [10] * 50) > 13


@pytest.mark.parametrize(("latency_s", "jobs", "desired"), [(1, 5, 1), (5, 5, 2), (5, 1, 1)])
def test_a_long_interactive_wait_adds_workers_only_if_jobs_share_one(latency_s, jobs, desired):
    bench = Bench(SLOW, lease(latency_s=latency_s))
    bench.submit(jobs, priority="interactive")
    hand_over(bench.planner, bench.now_s)
    assert bench.run() == {"m": desired}


def test_a_generous_max_tokens_is_corrected_by_what_jobs_really_take():
    bench = Bench(SLOW, lease(slots=1))
    bench.submit(101, max_tokens=999)
    hand_over(bench.planner, bench.now_s + 1)
    let_go(bench.planner, "w", tokens=lambda _: 50)
    bench.submit(-1)
    bench.run()
    assert bench.scale.backlog_tokens == 100 * 50


def test_only_a_full_worker_lowers_the_speed_and_both_measures_outlast_it():
    bench = Bench(SLOW, lease(start_s=33))
    for step in range(1, 4):
        bench.hear(lease(held=[1], running=1, busy_s=10 * step, decode_tokens=50 * step))
        bench.run()
    assert bench.scale.tokens_per_s is None
    for step in range(4, 7):
        bench.hear(lease(held=range(90), running=90, busy_s=10 * step, decode_tokens=400 * step))
        bench.run()
    bench.hear(lease(state="stopped"))
    assert bench.run(4000) == {"m": 0}
    assert (bench.scale.tokens_per_s, bench.scale.start_s) == (40, 33)


@pytest.mark.parametrize("cause", ["feature", "budget", "results"])
def test_jobs_that_more_workers_could_not_move_add_none(cause):
    bench = Bench(SLOW, lease(features=()))
    bench.paused = cause == "results"
    bench.submit(50_000, seen=10 * (cause != "budget"), parameters={"seed": 1} if cause == "feature" else None)
    assert bench.run(200) == {"m": 1}


def test_an_alias_scales_its_versions_by_weight_and_its_fallback_only_if_they_never_come():
    bench = Bench(SLOW + '[aliases.chat]\nsplit = { a = 3, b = 1 }\nfallback = ["c"]')
    bench.submit(6000, model="chat", priority="bulk")
    assert bench.run() == {"a": 9, "b": 3, "c": 0}
    assert bench.run(200)["c"] > 0


def test_a_bare_alias_wakes_its_first_model_unless_a_provider_serves_it():
    bench = Bench(SLOW + '[aliases.chat]\nfallback = ["cloud", "c"]\n[models.cloud]\n' + URL)
    bench.hear(lease(model="cloud", origin=PROVIDER))
    bench.submit(1, model="chat")
    assert bench.run() == {"c": 0}
    bench.hear(lease(model="cloud", origin=PROVIDER, state="stopped"))
    assert bench.run() == {"c": 1}


def test_made_up_models_are_bounded_and_crowd_out_no_listed_one():
    bench = Bench(SLOW + "[models.m]")
    for model in (*map(str, range(MOST_STRANGERS + 50)), "m"):
        bench.submit(1, model=model)
    found = bench.run()
    assert (len(found), found["m"]) == (MOST_STRANGERS + 1, 1)


def test_a_restarted_dispatcher_keeps_the_workers_that_it_finds_for_a_while():
    bench = Bench(SLOW, *map(lease, "abcde"))
    assert bench.run(110) == {"m": 5}
    assert bench.run(20) == {"m": 1}


def test_a_standby_reports_nothing_and_goes_on_from_the_leaders_figures():
    leader, standby = Bench(), Bench()
    leader.submit(6000, priority="bulk")
    leader.run()
    standby.leads = False
    standby.scaler.hear([msgspec.structs.replace(leader.scale, tokens_per_s=70, start_s=9)], standby.now_s)
    assert (standby.run(), standby.scale.desired) == ({}, 12)
    standby.leads = True
    assert standby.run(100) == {"m": 12}
    assert (standby.scale.tokens_per_s, standby.scale.start_s) == (70, 9)


def test_a_schedule_asks_one_start_up_early():
    text = SLOW + 'schedule = [{ hours = "08:00-09:00", min_workers = 4 }]\n[models.m]'
    bench = Bench(text, now_s=moment("2031-01-06T07:58Z"))
    assert bench.run(50) == {"m": 0}
    assert (bench.run(10), bench.scale.reason) == ({"m": 4}, "schedule")


@pytest.mark.parametrize(
    ("at", "least"),
    [
        ("2031-01-06T06:59Z", 0),  # a Monday
        ("2031-01-06T07:00Z", 4),
        ("2031-01-06T17:00Z", 0),
        ("2031-07-07T06:00Z", 4),  # summer time
        ("2031-01-11T12:00Z", 0),
        ("2031-01-07T02:00Z", 2),  # Monday's night
        ("2031-01-08T02:00Z", 0),
    ],
)
def test_a_schedule_follows_its_zones_wall_clock(at, least):
    config = parse(
        '[scaling]\ntime_zone = "Europe/Berlin"\n[models.m.scaling]\nschedule = ['
        '{ days = "mon-fri", hours = "8:00-18:00", min_workers = 4 },'
        '{ days = "Sat-Mon", hours = "22:00-06:00", min_workers = 2 }]'
    )
    assert scaling_of(config, "m").scheduled(moment(at)) == least


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[scaling]\ntime_zone = "Mars/Base"', "line 2: scaling.time_zone must be a time zone"),
        ('[scaling]\ntime_zone = "Europe"', "line 2: scaling.time_zone must be a time zone"),
        ("[scaling]\nmax_worker = 1", "line 2: scaling.max_worker is not a setting. Did you mean `max_workers`?"),
        ("[scaling]\ntokens_per_s = nan", "line 2: scaling.tokens_per_s must be a number from 1"),
        ("[scaling]\nmin_workers = 3\n[models.m.scaling]\nmax_workers = 2", "above models.m.scaling.max_workers"),
        ('[scaling]\nschedule = [{ days = "weekdays", min_workers = 1 }]', "scaling.schedule[0].days must be days"),
        ('[scaling]\nschedule = [{ hours = "8-25", min_workers = 1 }]', "scaling.schedule[0].hours must be two times"),
        ('[scaling]\nschedule = [{ hours = "8:00-8:00", min_workers = 1 }]', "schedule[0].hours begins when it ends"),
        ('[scaling]\nschedule = [{ days = "mon" }]', "scaling.schedule[0].min_workers is missing"),
        ("[scaling]\nschedule = [{ min_workers = 101 }]", "scaling.schedule[0].min_workers is above"),
        ("[aliases.a]\nsplit = { m = 1 }\n[models.a.scaling]", "line 3: models.a.scaling would scale nothing"),
        (
            '[[scaling.schedule]]\nmin_workers = 1\n[[scaling.schedule]]\nmin_workers = 1\ndays = "x"',
            "line 5: scaling.schedule[1].days must be days",
        ),
    ],
)
def test_a_wrong_setting_is_refused_with_its_key(text, message):
    with pytest.raises(BadInput) as raised:
        parse(text)
    assert message in str(raised.value)


async def test_only_the_leader_reports_and_its_successor_knows_the_figure(rig):
    farm = await rig.start(workers=0, scaling={"tokens_per_s": 1, "max_workers": 5})
    dispatchers = [rig.dispatcher, await rig.add_dispatcher()]
    for _ in range(9):
        await farm.submit(model="m", prompt="Hello", max_tokens=500)

    def figures(scales):
        return [scale.desired for scale in scales if scale.model == "m"]

    await until(lambda: all(figures(each.fleet().scaling) == [5] for each in dispatchers))
    standby, leader = sorted(dispatchers, key=lambda each: figures(each.scaler.own()))
    assert figures(standby.scaler.own()) == []
    await rig.stop(leader)
    assert await until(lambda: figures(standby.scaler.own())) == [5]


async def test_a_producer_that_waits_for_a_worker_before_it_publishes_wakes_the_model(rig):
    farm = await rig.start(workers=0)
    assert "no worker" in await farm.why_waiting("m")
    await until(lambda: [scale for scale in rig.dispatcher.scaler.own() if (scale.model, scale.desired) == ("m", 1)])
