"""Carries out the plan: the small model on the farm and on vLLM, and then the large one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from benchmarks import workloads
from benchmarks.farm_side import Farm, standing_farm
from benchmarks.floor import Arithmetic
from benchmarks.harness import fetch, progress
from benchmarks.speed import plan
from benchmarks.speed.record import Record
from benchmarks.speed.trials import Farms, run_trial
from benchmarks.vllm_side import Vllm
from benchmarks.workloads import LARGE_MODEL, MODEL, RECIPES, Workload
from jetfarm.errors import JetfarmError

LARGE_CACHE_TOKENS = 6144  # room for all of `large`, and little enough that three farms can stand at once
QUICK_ROWS, QUICK_TOKENS = 2, 8


class Measurer:
    """The constructor downloads and installs, so that no clock runs meanwhile."""

    def __init__(self, record: Record, repeats: int, save: Callable[[], None]) -> None:
        self._record, self._repeats, self._save = record, repeats, save
        self._dtype = record.setup.dtype
        self._trials = plan.trials(record.parts, repeats)
        self._sessions = {
            name: each for name, each in plan.sessions(record.parts).items() if name not in record.skipped
        }
        self._workloads = {trial.workload: self._build(trial.workload) for trial in self._trials}
        models = {MODEL} | {workload.model for workload in self._workloads.values()}
        self._arithmetic = {model: Arithmetic(fetch(model)) for model in models}
        record.large_parameters = max(each.parameters for each in self._arithmetic.values())
        self._vllm = Vllm() if self._sessions else None
        if self._vllm:
            record.vllm_package = self._vllm.package
            record.notes += self._vllm.handicaps

    def run(self) -> None:
        self._record.flops_per_s = self._arithmetic[MODEL].best_flops_per_s(self._dtype)
        for model in (MODEL, LARGE_MODEL):
            self._run_farms([trial for trial in self._trials if RECIPES[trial.workload].model == model])
            for name, chosen in self._sessions.items():
                if self._vllm and RECIPES[chosen[0]].model == model:
                    self._run_session(self._vllm, name, [self._workloads[each] for each in chosen])
                    self._save()

    def _build(self, name: str) -> Workload:
        workload = workloads.build(name, self._record.setup.seed)
        if not self._record.setup.quick:
            return workload
        rows = workload.rows[: QUICK_ROWS * (10 if name == "tenfold" else 1)]
        if not workload.is_scoring:
            rows = [row | {"body": row["body"] | {"max_tokens": QUICK_TOKENS}} for row in rows]
        return replace(workload, model=MODEL, rows=rows)

    def _run_farms(self, trials: list[plan.Trial]) -> None:
        if not trials:
            return
        farms = Farms(partial(self._start, self._workloads[trials[0].workload].model))
        try:
            for number, trial in enumerate(trials):
                farms.keep_only({side for later in trials[number:] for side in later.sides})
                workload = self._workloads[trial.workload]
                run_trial(trial, workload, farms, self._record)
                self._count(workload)
                self._save()
        finally:
            farms.keep_only(set())

    def _start(self, model: str, side: str) -> AbstractContextManager[Farm]:
        kv_bytes = self._cache_bytes(model)
        if side == "fixed-cache":
            kv_bytes = workloads.cache_bytes(model, self._dtype, plan.FIXED_CACHE_TOKENS)
        flags = ("--device", "cpu", "--dtype", self._dtype, *plan.SIDES[side])
        return standing_farm(*flags, model=model, kv_bytes=kv_bytes)

    def _cache_bytes(self, model: str) -> int | None:
        return workloads.cache_bytes(model, self._dtype, LARGE_CACHE_TOKENS) if model == LARGE_MODEL else None

    def _count(self, workload: Workload) -> None:
        record = self._record
        if workload.is_scoring:
            # As the engine parts them: a choice's tokens are those beyond its context's own.
            encode = workloads.tokenizer().encode
            pairs = ((row["prompt"], choice) for row in workload.rows for choice in row["choices"])
            tokens = sum(len(encode(context + choice).ids) - len(encode(context).ids) for context, choice in pairs)
            record.scored_tokens[workload.name] = tokens
        if run := record.median(workload.name) or record.median(workload.name, "draft"):
            arithmetic = self._arithmetic[workload.model]
            record.floors[workload.name] = arithmetic.floor(workload, run.answers.output_tokens, record.flops_per_s)

    def _run_session(self, vllm: Vllm, name: str, chosen: list[Workload]) -> None:
        if name == "suffix" and not vllm.has("arctic_inference"):
            self._record.failures[name] = "It needs the package arctic-inference, which vLLM's venv lacks."
            return
        settings = dict(plan.SESSIONS[name])
        if kv_bytes := self._cache_bytes(chosen[0].model):
            settings["kv_cache_memory_bytes"] = kv_bytes
        progress(f"vLLM, {name}: this takes minutes")
        try:
            run = self._record.vllm[name] = vllm.run(name, chosen, self._dtype, self._repeats, **settings)
            for workload, answers in run.answers.items():
                progress(f"vLLM, {name}, {workload}: {answers.seconds:.2f} s")
        except JetfarmError as error:
            progress(f"vLLM, {name}: {error}")
            self._record.failures[name] = str(error)
