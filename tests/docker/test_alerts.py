"""The alert rules under `promtool test rules`. A series has a value for each minute."""

import re

import yaml

from tests.docker.tools import DOCKER, ROOT, output_of, tool

RULES = DOCKER / "prometheus" / "alerts.yml"
SERVING = 'jetfarm_workers{model="m", state="serving"}'
QUEUED = 'jetfarm_queue_jobs{model="m", priority="bulk"}'
DESIRED = 'jetfarm_desired_workers{model="m"}'
ZERO, ONE = "0x40", "1x40"


def ready(job, instance="a"):
    return f'jetfarm_ready{{job="{job}", instance="{instance}"}}'


def age(priority):
    return f'jetfarm_queue_age_seconds{{model="m", priority="{priority}"}}'


def results(**each_minute):
    return {f'jetfarm_results_total{{model="m", status="{name}"}}': f"0+{n}x40" for name, n in each_minute.items()}


def requests(**each_minute):
    return {f'jetfarm_gateway_requests_total{{status="{name[1:]}"}}': f"0+{n}x40" for name, n in each_minute.items()}


def none_ready(job):
    firing = [{ready(job): ZERO}, {ready("worker"): ONE}]
    return firing, [{ready(job): ZERO, ready(job, "b"): ONE}, {ready(job): "1x38 0 0"}]


# For each alert, the farms in which it fires at the 40th minute, and those in which it does not.
CASES = {
    "NoDispatcher": none_ready("dispatcher"),
    "NoGateway": none_ready("gateway"),
    "NoLedger": none_ready("ledger"),
    "RoleNotReady": (
        [{ready("worker"): ZERO}, {'up{job="ledger"}': ZERO}],
        [{ready("worker"): "_x30 0x10"}, {ready("worker"): ONE, 'up{job="worker"}': ONE, 'up{job="other"}': ZERO}],
    ),
    "NoWorker": (
        [{QUEUED: ONE}, {QUEUED: ONE, SERVING: ZERO, SERVING.replace("serving", "paused"): ONE}],
        [{QUEUED: ONE, SERVING: ONE}, {QUEUED: ZERO, SERVING: ZERO}, {QUEUED: "0x30 1x9", SERVING: ZERO}],
    ),
    "TooFewWorkers": (
        [{DESIRED: "3x40", SERVING: ONE}],
        [{DESIRED: ONE, SERVING: ONE}, {DESIRED: "1x30 3x9", SERVING: ONE}],
    ),
    "InteractiveJobsWait": (
        [{age("interactive"): "45x40", SERVING: ONE}],
        [
            {age("interactive"): ONE, age("bulk"): "9000x40", SERVING: ONE},
            {age("interactive"): "45x40", SERVING: ZERO},  # waking from zero
        ],
    ),
    "JobsFail": ([results(ok=90, error=10, cancelled=900)], [results(ok=99, error=1), results(ok=0, error=0)]),
    "RequestsFail": ([requests(_200=90, _503=10)], [requests(_200=50, _429=49, _500=1)]),
    "WorkersDie": (
        [{"jetfarm_dispatcher_lapses_total": "0x35 1 2 3 4 4"}],
        [{f'jetfarm_dispatcher_lapses_total{{instance="{name}"}}': "9x35 10x4" for name in "abcd"}],
    ),
    "BillingIsBehind": ([{"jetfarm_ledger_lag_seconds": "0+60x40"}], [{"jetfarm_ledger_lag_seconds": "20x40"}]),
    "StreamIsFilling": ([{"jetfarm_stream_fill_ratio": "0.85x40"}], [{"jetfarm_stream_fill_ratio": "0.75x40"}]),
    "KeysAreStale": ([{"jetfarm_gateway_keys_stale": ONE}], [{"jetfarm_gateway_keys_stale": "0x37 1x2"}]),
    "DeadLetters": ([{"jetfarm_dead_letters": "7x35 8x4"}], [{"jetfarm_dead_letters": "7x40"}]),
}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    def case(name, series, fires):
        query = f'count(ALERTS{{alertname="Jetfarm{name}", alertstate="firing"}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": each, "values": values} for each, values in series.items()],
            "promql_expr_test": [
                {"expr": query, "eval_time": "40m", "exp_samples": [{"labels": "{}", "value": int(fires)}]}
            ],
        }

    tests = [
        case(name, series, farms is firing)
        for name, (firing, quiet) in CASES.items()
        for farms in (firing, quiet)
        for series in farms
    ]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    assert "SUCCESS" in output_of(tool("promtool"), "test", "rules", tmp_path / "tests.yml")


def test_each_alert_is_tested_and_in_the_manual():
    alerts = set(re.findall(r"alert: Jetfarm(\w+)", RULES.read_text()))
    assert alerts == set(CASES) == set(re.findall(r"(?m)^\| `Jetfarm(\w+)`", (ROOT / "docs/operations.md").read_text()))


def test_the_scrape_configuration_is_valid():
    assert f"{len(CASES)} rules found" in output_of(
        tool("promtool"), "check", "config", RULES.with_name("prometheus.yml")
    )
