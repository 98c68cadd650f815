import json
import socket
import sys
import urllib.error
import urllib.request

import msgspec
import pytest

from jetfarm.cli.autoscaling import Autoscaler
from jetfarm.cli.crew import Crew, Span, span_of, wanted
from jetfarm.cli.lineup import Launch
from jetfarm.cli.placement import Gpu
from jetfarm.cli.processes import Family
from jetfarm.config import Config
from jetfarm.errors import BadInput
from jetfarm.protocol.fleet import Fleet, Scale
from tests.dispatcher.planning import lease
from tests.servers import until


def config(**scaling):
    return msgspec.convert({"scaling": scaling}, Config)


def test_workers_is_the_start_and_the_minimum_unless_the_config_has_one():
    span = span_of(config(), "m", 2, 4)
    assert [wanted(config(), "m", span, desired, 0) for desired in (0, 3, 9)] == [2, 3, 4]
    assert wanted(config(min_workers=0), "m", span, 0, 0) == 0
    assert wanted(config(schedule=[{"min_workers": 3}]), "m", span, 0, 0) == 3
    assert span_of(config(min_workers=0, max_workers=3), "m", None, 4) == Span(0, 3)
    with pytest.raises(BadInput, match="--workers 5 is above --max-workers 4"):
        span_of(config(), "m", 5, 4)
    with pytest.raises(BadInput, match=r"scaling\.min_workers is 5"):
        span_of(config(min_workers=5), "m", None, 4)


class Machine:
    """Real processes in the workers' places."""

    def __init__(self, family, gpus, command=("sleep", "600")):
        self.family, self.workers = family, {}
        self.crew = Crew(Span(0, len(gpus)), [Launch(None, [], each) for each in gpus])
        self.autoscaler = Autoscaler(
            config(), {"m": self.crew}, family, self.workers, lambda _: family.start("worker", command, {}, 2)
        )

    def follow(self, desired, running=(), others=(), now_s=0):
        leases = [
            lease(host=socket.gethostname(), pid=worker.process.pid, running=jobs)
            for worker, jobs in zip(self.workers, running, strict=False)
        ]
        scales = [Scale(model="m", desired=desired, workers=0, reason="", backlog_tokens=0)] * (desired is not None)
        self.autoscaler.follow(Fleet([], [*leases, *others], scaling=scales), now_s, 0)
        return list(self.crew.staying.values())


async def test_the_least_busy_leave_and_none_does_without_a_dispatchers_word():
    with Family() as family:
        machine = Machine(family, [()] * 3)
        idle, busy, loading = machine.follow(9)
        assert machine.follow(None) == [idle, busy, loading]
        assert machine.follow(2, running=[0, 5]) == [idle, busy]
        assert machine.follow(2, running=[0, 5], others=[lease(host="elsewhere", role="prefill")]) == [idle, busy]
        assert machine.follow(2, running=[0, 5], others=[lease(host="elsewhere")]) == [busy]
        await until(lambda: idle.fate and loading.fate)
        machine.follow(1)
        assert "SIGTERM" in idle.fate
        assert family.children == list(machine.workers) == [busy]


def test_the_first_workers_stay_a_while_though_no_job_has_come():
    with Family() as family:
        machine = Machine(family, [()] * 2)
        machine.crew.span = Span(2, 2)
        machine.autoscaler.reconfigure(config(min_workers=0, fall_after_s=60))
        assert [len(machine.follow(0, now_s=now_s)) for now_s in (100, 159, 160)] == [2, 2, 0]


def test_workers_that_share_a_card_load_in_turn():
    with Family() as family:
        first, second = Gpu(0, "0"), Gpu(1, "1")
        machine = Machine(family, [(first,), (first,), (second,)])
        machine.follow(3)
        assert [launch.gpus for launch in machine.workers.values()] == [(first,), (second,)]
        assert len(machine.follow(3, running=[0])) == 3


@pytest.mark.parametrize("status", [1, 2])
async def test_a_worker_that_cannot_start_is_not_replaced_or_joined(status):
    with Family() as family:
        machine = Machine(family, [()] * 3, [sys.executable, "-c", f"raise SystemExit({status})"])
        [worker] = machine.follow(1)
        await until(lambda: worker.fate)
        assert machine.follow(3) == machine.follow(3) == [worker]


async def test_a_farm_wakes_for_a_refused_request_serves_a_job_and_sleeps_again(cli, tiny_model):
    (cli.folder / "farm.toml").write_text("[scaling]\nsleep_after_s = 600\n")
    farm = cli.up("--model", tiny_model, "--workers=0", "--max-workers=1", "--config=farm.toml")
    assert not cli.roles(farm, "worker")

    def ask(**fields):
        body = json.dumps({"model": str(tiny_model), "prompt": "Hello", "max_tokens": 2, **fields}).encode()
        request = urllib.request.Request(f"{farm.http}/v1/completions", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=240) as response:
            return json.load(response)

    with pytest.raises(urllib.error.HTTPError, match="503") as refused:
        ask(service_tier="priority")
    refused.value.close()
    await until(lambda: cli.roles(farm, "worker"))
    assert ask()["usage"]["completion_tokens"] > 0

    (cli.folder / "farm.toml").write_text("[scaling]\nsleep_after_s = 0\nfall_after_s = 0\n")
    await until(lambda: not cli.roles(farm, "worker"), 240)
    [scale] = json.loads(cli("status", "--json").stdout)["scaling"]
    assert (scale["desired"], scale["reason"]) == (0, "idle")
    assert scale["start_s"] > 0
