"""Which workers a one-machine farm runs, given the names asked for, the config and the flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from jetfarm.cli import recipes
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.placement import Demand, Gpu, Seat, place
from jetfarm.cli.recipes import Local, Recipe, Upstream
from jetfarm.config import Config, ModelSettings
from jetfarm.errors import BadInput
from jetfarm.protocol.fleet import Role

# vLLM runs a process, on a GPU of its own, for each combination of these.
_PARALLELISM = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size", "data_parallel_size")


@dataclass(frozen=True)
class Lineup:
    local: Sequence[Local] = ()  # one for each model, however many workers it gets
    upstream: Sequence[Upstream] = ()

    @property
    def engines(self) -> set[str]:
        return {each.engine for each in self.local} | {each.engine for each in self.upstream}

    def unsplit(self) -> "Lineup":
        """Without prefill workers."""
        local = [replace(each, settings=structs.replace(each.settings, prefill_workers=0)) for each in self.local]
        return replace(self, local=local)


@dataclass(frozen=True)
class Launch:
    """One worker's process."""

    recipe: Recipe
    arguments: Sequence[str]
    gpus: tuple[Gpu, ...] = ()
    turn: int = 0
    role: Role = "both"

    @property
    def env(self) -> Mapping[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in self.gpus)} if self.gpus else {}

    def __str__(self) -> str:
        how = f"through {self.recipe.provider}" if isinstance(self.recipe, Upstream) else f"on {self.recipe.engine}"
        cards = f", GPU {'+'.join(str(gpu.number) for gpu in self.gpus)}" if self.gpus else ""
        return f"{self.recipe.model} {how}{cards}{'' if self.role == 'both' else f', for {self.role}'}"


def line_up(
    config: Config, names: Sequence[str] | None, flags: EngineFlags, workers: int | None, *, local_only: bool = False
) -> Lineup:
    """`names` are models or aliases, and None is all that the config has. `workers` is for each local model."""
    if workers == 0:
        if flags.given():
            raise BadInput(f"--workers 0 starts no worker, so nothing would honour {flags.given()[0]}.")
        return Lineup()
    listed, asked = (filter(config.is_model, config.models), config.aliases) if names is None else ((), names)
    models = list(dict.fromkeys([*listed, *(model for name in asked for model in config.targets(name))]))
    if not models:
        raise BadInput("Name the model to serve with --model, list models in a --config file, or pass --workers 0.")
    if flags.upstream_url and len(models) > 1:
        raise BadInput(f"--upstream-url serves one model, and there are {len(models)}. List providers in a config.")
    local = [
        recipes.local(config, model, flags)
        for model in models
        if _loads(config, model, flags, workers, named=model in (names or ()))
    ]
    upstream = [each for model in models for each in recipes.upstreams(config, model, flags)]
    if flags.forwards and not upstream:
        raise recipes.no_provider(config, models, flags)
    if not local and (flags.loads or (workers or 0) > 1):
        unused = flags.given()[0] if flags.loads else "--workers"
        raise BadInput(f"No model is loaded on this machine, so nothing would honour {unused}.")
    lineup = Lineup(local, [each for each in upstream if not (local_only and each.settings.outside)])
    served = {each.model for each in lineup.local} | {each.model for each in lineup.upstream}
    for name in names or ():
        if not served & set(config.targets(name)):
            if any(each.model in config.targets(name) for each in upstream):
                raise BadInput(f"Only outside providers serve {name!r}, and these jobs are local only.")
            raise BadInput(f"Nothing here would serve {name!r}. Give its models workers or providers in the config.")
    return lineup


def _loads(config: Config, model: str, flags: EngineFlags, workers: int | None, *, named: bool) -> bool:
    settings = config.models.get(model, ModelSettings())
    if flags.forwards or config.is_bare(model):
        return False
    if settings.workers == 0 or settings.only_providers:
        return named and (flags.loads or not settings.providers)  # the command line outranks the config
    return True


def launches(
    lineup: Lineup, config: Config, workers: int | Mapping[str, int] | None, gpus: Sequence[Gpu], cores: int
) -> list[Launch]:
    """`workers` is one number for all the local models, or one for each. Their prefill workers come on top."""
    demands: list[Demand] = []
    roles: dict[str, tuple[Local, Role]] = {}  # by the name of a demand
    for each in lineup.local:
        count, prefills = (
            workers[each.model] if isinstance(workers, Mapping) else workers,
            each.settings.prefill_workers,
        )
        if count != 0:
            demands.append(_demand(each, config, count))
            roles[each.model] = (each, "decode" if prefills else "both")
            if prefills:
                demands.append(replace(demands[-1], model=f"{each.model} (prefill)", workers=prefills))
                roles[demands[-1].model] = (each, "prefill")
    seats = place(demands, gpus)
    threads = [f"--threads={config.worker.threads or max(cores // len(seats), 1)}"] if len(seats) > 1 else []

    def launch(seat: Seat, recipe: Local, role: Role) -> Launch:
        # A pinned worker counts its own cards from 0.
        flags = replace(recipe.flags, device="cuda") if seat.gpus and ":" in recipe.settings.device else recipe.flags
        arguments = [f"--model={recipe.model}", *flags.arguments(), *threads, *[f"--role={role}"] * (role != "both")]
        return Launch(recipe, arguments, seat.gpus, seat.turn, role)

    return [
        *(launch(seat, *roles[seat.model]) for seat in seats),
        *(Launch(each, [f"--model={each.model}", *each.flags.arguments()]) for each in lineup.upstream),
    ]


def _demand(recipe: Local, config: Config, workers: int | None) -> Demand:
    """An argument of the wrong type counts for nothing here: the engine refuses it, and only that worker stops."""
    arguments, cards = recipe.settings.engine_args, 1
    for name in _PARALLELISM:
        if (size := str(arguments.get(name))).isdecimal():
            cards *= max(int(size), 1)
    if recipe.engine == "torch":
        share = 0.0 if config.worker.kv_cache_mb else None  # it checks for itself that this much is free
    else:
        given = arguments.get("gpu_memory_utilization")
        share = given if isinstance(given, float) and 0 < given < 1 else None
    return Demand(recipe.model, workers or recipe.settings.workers or None, recipe.settings.device, cards, share)
