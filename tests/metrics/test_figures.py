import sys
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jetfarm.cli import recipes
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.config import Config, ModelSettings, ProviderSettings, TenantSettings
from jetfarm.db import figures as ledger
from jetfarm.db.bills import bill_of
from jetfarm.errors import BadInput
from jetfarm.metrics.exposition import exposed
from jetfarm.metrics.samples import MOST_NAMES, OTHER, Histogram, Sample
from jetfarm.protocol.fleet import Lease, Ticket
from jetfarm.protocol.money import NANOS
from jetfarm.protocol.results import Chunk, Error
from jetfarm.protocol.shifts import Rate
from jetfarm.workers.cards import card_samples
from jetfarm.workers.engines.interface import Capacity, Output
from jetfarm.workers.figures import Figures, Stopwatch
from tests.db.test_bills import ended


def test_a_histogram_is_cumulative_users_text_stays_text_and_another_versions_samples_are_left_out():
    name, histogram = 'a"} 1\n\\é', Histogram("batch_fill_ratio", "model")
    for value in (-1, 0.5, 0.5, 7):
        histogram.observe((name,), value)
    strange = [Sample("unheard_of", 1), Sample("job_seconds", 1, counts=[1, 2])]
    [family] = text_string_to_metric_families(exposed([*histogram.samples(), *strange]).decode())
    assert {sample.labels["model"] for sample in family.samples} == {name}
    values = {sample.labels.get("le", sample.name.rpartition("_")[2]): sample.value for sample in family.samples}
    assert values.items() >= {"0.25": 1, "0.5": 3, "1.0": 3, "+Inf": 4, "count": 4, "sum": 8}.items()


def test_made_up_names_neither_add_series_without_end_nor_crowd_out_real_ones():
    figures, error = ledger.Figures(Config(tenants={"listed": TenantSettings()})), Error("invalid_job", "")
    figures.note(bill_of(*ended(n, model=f"m{n}", status="error", error=error)) for n in range(1000))
    figures.note(bill_of(*ended(n, tenant=f"t{n}", served_model="real")) for n in range(1000))
    figures.note([bill_of(*ended(0, tenant="listed", served_model="real"))])
    samples = list(figures.samples())
    assert {sample.labels["model"] for sample in samples if sample.labels} == {OTHER, "real"}
    billed = {sample.labels["tenant"]: sample.value for sample in samples if sample.name == "billed_total"}
    assert len(billed) == MOST_NAMES + 2
    assert (billed["listed"], billed[OTHER]) == (7 / NANOS, 7 * (1000 - MOST_NAMES) / NANOS)


@pytest.mark.parametrize(
    ("stream", "offset", "first_token_s", "token_s"), [(True, 0, 3, 2), (True, 5, None, 2), (False, 0, None, 2.5)]
)
def test_a_worker_times_tokens_and_prices_its_time(stream, offset, first_token_s, token_s):
    names = dict.fromkeys(("key", "id", "run", "tenant", "model", "priority", "ack_subject"), "x")
    ticket, watch = Ticket(seq=1, queued_ns=0, stream=stream, **names), Stopwatch(1 * NANOS)
    figures = Figures("m", ())
    figures.note_taken(ticket, watch)
    figures.note_output(ticket, watch, Output(0, [Chunk(choice, offset, [1, 2], "") for choice in (0, 1)]), 3 * NANOS)
    rest = [Chunk(choice, offset + 2, [3], "") for choice in (0, 1)]
    figures.note_output(ticket, watch, Output(0, rest), 5 * NANOS)
    last = Output(0, [Chunk(0, offset + 3, [4], "")], done=True, prompt_tokens=10, cached_tokens=4, busy_s=1800)
    figures.note_output(ticket, watch, last, (7 if stream else 11) * NANOS)
    lease = Lease(worker="w", model="m", serial=1, epoch=0, ttl_s=1)
    capacity = Capacity((), 1, 1, kv_tokens=100, kv_used_tokens=25)
    values = {each.name: each.value for each in figures.samples(lease, capacity, Rate(2 * NANOS), up_s=7200)}
    assert values.get("time_to_first_token_seconds") == first_token_s
    assert (values["queue_wait_seconds"], values["time_per_output_token_seconds"]) == (1, token_s)
    assert (values["work_cost_total"], values["worker_cost_total"], values["worker_kv_used_ratio"]) == (1, 4, 0.25)
    assert (values["worker_prompt_tokens_total"], values["worker_cached_tokens_total"]) == (10, 4)


def test_a_worker_reports_the_gpus_that_it_may_use_and_whatever_each_can_tell(monkeypatch):
    def utilisation(card):
        if card == 2:
            raise LookupError("Not Supported")
        return SimpleNamespace(gpu=40)

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetUUID="GPU-{}abc".format,
        nvmlDeviceGetUtilizationRates=utilisation,
        nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(used=card, total=8),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-2a")
    assert [(sample.labels["gpu"], sample.name, sample.value) for sample in card_samples("w")] == [
        ("GPU-1abc", "gpu_busy_ratio", 0.4),
        ("GPU-1abc", "gpu_memory_used_bytes", 1),
        ("GPU-1abc", "gpu_memory_bytes", 8),
        ("GPU-2abc", "gpu_memory_used_bytes", 2),
        ("GPU-2abc", "gpu_memory_bytes", 8),
    ]


def test_the_hourly_flag_outranks_the_config_and_leaves_a_models_providers_alone():
    config = Config(models={"m": ModelSettings(hourly_cost=3, providers={"p": ProviderSettings(url="http://x/v1")})})
    flags = EngineFlags(hourly_cost="2.5")
    assert recipes.recipe(config, "m", EngineFlags()).hourly_nanos == 3 * NANOS
    assert "--hourly-cost=2.5" in recipes.recipe(config, "m", flags).flags.arguments()
    assert recipes.recipe(config, "m", flags).hourly_nanos == 2.5 * NANOS
    assert recipes.upstreams(config, "m", flags)[0].hourly_nanos == 0
    assert recipes.recipe(config, "m", EngineFlags(provider="p", hourly_cost="1")).hourly_nanos == NANOS
    for wrong in ("-1", "nan", "$2"):
        with pytest.raises(BadInput, match="--hourly-cost takes an amount"):
            EngineFlags(hourly_cost=wrong)
