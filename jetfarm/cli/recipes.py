"""What one worker runs: the model's settings in the config, with the flags laid over them."""

from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import msgspec

from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.config import MIB, Config, ModelSettings, ProviderSettings, WrongSetting
from jetfarm.errors import BadInput
from jetfarm.protocol.fleet import Origin, Role
from jetfarm.protocol.subjects import short_hash
from jetfarm.workers.engines.edition import files_mark
from jetfarm.workers.engines.interface import Engine, EngineOptions

EDITION_CHARS = 16

_DECIDING_ARGUMENTS = frozenset(
    {"dtype", "quantization", "kv_cache_dtype", "revision", "tokenizer", "hf_overrides", "pooler_config"}
)
_TORCH_QUANTIZATIONS = ("int8", "int4")
# Flags that override one of the config's `engine_args`.
_SAME_ARGUMENT = {"dtype": "dtype", "quantize": "quantization"}


@dataclass(frozen=True)
class Local:
    """An engine that loads the model in the worker."""

    model: str
    settings: ModelSettings
    flags: EngineFlags  # those that make `jetfarm worker` arrive at this recipe
    role: Role = "both"

    @property
    def engine(self) -> str:
        return self.settings.engine or "torch"

    @property
    def origin(self) -> Origin:
        return Origin(cost=self.settings.cost)

    @property
    def hourly_nanos(self) -> int:
        return self.flags.hourly_nanos(self.settings.hourly_cost)

    def edition(self) -> str:
        """Of what decides the answers. The device, the engine and its sizes do not, so a run resumes across them."""
        settings = self.settings
        arguments = {key: value for key, value in settings.engine_args.items() if key in _DECIDING_ARGUMENTS}
        source = settings.source or self.model
        decided = (files_mark(source) or source, settings.dtype, settings.quantize, arguments)
        return short_hash(msgspec.json.encode(decided, order="sorted").decode(), chars=EDITION_CHARS)

    def options(self, config: Config, threads: int | None) -> EngineOptions:
        settings, worker = self.settings, config.worker
        return EngineOptions(
            model=settings.source or self.model,
            dtype=settings.dtype,
            device=settings.device,
            speculation=settings.speculation,
            kv_cache_bytes=worker.kv_cache_mb and worker.kv_cache_mb * MIB,
            slots=worker.slots,
            threads=threads or worker.threads,
            draft_model=settings.draft_model,
            quantize=settings.quantize,
            arguments=settings.engine_args,
            role=self.role,
        )

    def load(self, config: Config, threads: int | None) -> Engine:
        options = self.options(config, threads)
        if self.engine == "vllm":
            from jetfarm.workers.engines.vllm.engine import VllmEngine

            return VllmEngine(options)
        from jetfarm.workers.engines.torch.engine import start_engine

        return start_engine(options)


@dataclass(frozen=True)
class Upstream:
    """An engine that forwards to a provider."""

    model: str
    provider: str
    settings: ProviderSettings
    flags: EngineFlags
    engine = "upstream"

    @property
    def origin(self) -> Origin:
        return Origin(self.provider, self.settings.outside, self.settings.cost)

    @property
    def hourly_nanos(self) -> int:
        return self.flags.hourly_nanos(self.settings.hourly_cost)

    def edition(self) -> str:
        address = urlsplit(self.settings.url)  # without its login and query, where a key may stand
        host = address.netloc.rpartition("@")[2]
        return short_hash(host, address.path, self.settings.model or self.model, chars=EDITION_CHARS)

    def load(self, config: Config, threads: int | None) -> Engine:
        from jetfarm.workers.engines.upstream.engine import UpstreamEngine

        return UpstreamEngine(self.model, self.settings)


Recipe = Local | Upstream


def local(config: Config, model: str, flags: EngineFlags) -> Local:
    settings = config.models.get(model, ModelSettings())
    names = ("engine", "dtype", "device", "speculation", "draft_model", "quantize")
    overridden = {key for name, key in _SAME_ARGUMENT.items() if getattr(flags, name)}
    kept = [(key, value) for key, value in settings.engine_args.items() if key.lstrip("-") not in overridden]
    arguments = [*kept, *flags.engine_arguments().items()]
    settings = msgspec.structs.replace(
        settings,
        **{name: getattr(flags, name) for name in names if getattr(flags, name)},
        # vLLM's command line spells them with dashes, and its Python API with underscores.
        engine_args={key.lstrip("-").replace("-", "_"): value for key, value in arguments},
    )
    if settings.engine != "vllm":
        _check_for_torch(model, settings, flags)
    return Local(model, settings, replace(flags, engine=settings.engine or "torch"))


def _check_for_torch(model: str, settings: ModelSettings, flags: EngineFlags) -> None:
    if flags.engine_arg:
        raise BadInput("The torch engine cannot honour --engine-arg. Leave it out, or pass --engine vllm.")
    if settings.engine_args:
        raise WrongSetting(("models", model, "engine_args"), "is beyond the torch engine. Remove it, or use vllm")
    if settings.quantize not in (None, *_TORCH_QUANTIZATIONS):
        choices = " or ".join(_TORCH_QUANTIZATIONS)
        if flags.quantize:
            raise BadInput(f"The torch engine has no --quantize {flags.quantize}. Pass {choices}, or --engine vllm.")
        raise WrongSetting(("models", model, "quantize"), f"must be {choices} on the torch engine. Or use vllm")


def upstreams(config: Config, model: str, flags: EngineFlags) -> list[Upstream]:
    """The model's providers, or only the one that the flags name."""
    if flags.upstream_url:
        settings = ProviderSettings(url=flags.upstream_url, key_env=flags.upstream_key_env, model=flags.upstream_model)
        return [Upstream(model, urlsplit(flags.upstream_url).netloc, settings, flags)]
    # `jetfarm up --hourly-cost` is for its own workers, not for the providers that stand beside them.
    hourly_cost = (
        flags.hourly_cost if flags.forwards or config.models.get(model, ModelSettings()).only_providers else None
    )
    return [
        Upstream(model, name, settings, EngineFlags(provider=name, hourly_cost=hourly_cost))
        for name, settings in config.models.get(model, ModelSettings()).providers.items()
        if flags.provider in (None, name)
    ]


def no_provider(config: Config, models: list[str], flags: EngineFlags) -> BadInput:
    known = [name for model in models if model in config.models for name in config.models[model].providers]
    if flags.provider and known:
        return BadInput(f"There is no provider {flags.provider!r}. Pass one of: {', '.join(dict.fromkeys(known))}.")
    return BadInput(
        f"The config has no provider for {' or '.join(map(repr, models))}. "
        "Add one as [models.M.providers.NAME], or pass --upstream-url."
    )


def recipe(config: Config, model: str, flags: EngineFlags, role: Role = "both") -> Recipe:
    """For `jetfarm worker`, which runs exactly one engine."""
    settings = config.models.get(model, ModelSettings())
    if not config.is_model(model):
        targets = ", ".join(config.targets(model))
        raise BadInput(f"{model!r} is an alias, and a worker serves a model. Pass one of: {targets}.")
    if flags.loads or not (flags.forwards or settings.only_providers):
        return replace(local(config, model, flags), role=role)
    if role != "both":
        raise BadInput(f"The upstream engine runs no model itself, so it cannot honour --role {role}. Leave it out.")
    found = upstreams(config, model, flags)
    if not found:
        raise no_provider(config, [model], flags)
    if len(found) > 1:
        names = ", ".join(each.provider for each in found)
        raise BadInput(f"{model!r} has several providers. Pass --provider with one of: {names}.")
    return found[0]
