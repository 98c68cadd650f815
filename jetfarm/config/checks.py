"""What a config must satisfy beyond the type and range of each value."""

import re
from urllib.parse import urlsplit

from jetfarm.config.scaling import check_scaling
from jetfarm.config.settings import AliasSettings, Config, Key, ModelSettings, WrongSetting
from jetfarm.errors import BadInput
from jetfarm.protocol import limits
from jetfarm.protocol.features import FORWARDABLE
from jetfarm.protocol.subjects import Subjects, check_name

MOST_TARGETS = 64  # of one alias


def check(config: Config) -> None:
    """Raises WrongSetting."""
    try:
        Subjects(config.prefix)
    except BadInput as error:
        raise WrongSetting(("prefix",), f"cannot be used. {error}") from None
    for tenant, settings in config.tenants.items():
        _check_name(("tenants", tenant), "tenant", tenant, limits.TENANT_BYTES)
        if settings.budget_period and settings.budget is None:
            raise WrongSetting(("tenants", tenant, "budget_period"), "limits nothing without a `budget`")
    for name, model in config.models.items():
        _check_model(name, model)
    for name, alias in config.aliases.items():
        _check_alias(config, name, alias)
    check_scaling(config)


def url_fault(url: str) -> str | None:
    shape = "must be an http:// or https:// URL up to the API's version, such as https://HOST/v1"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            return shape
    except ValueError:
        return shape
    if " " in url or not url.isprintable() or parts.fragment:
        return shape
    if parts.path.rstrip("/").endswith(("/completions", "/embeddings")):
        return "must end at the API's version, such as /v1. The worker adds the rest"
    return None


def key_env_fault(name: str) -> str | None:
    # Some providers' keys would pass for a variable's name, and later messages quote the name.
    if re.fullmatch(r"[A-Z_][A-Z0-9_]{0,127}|[A-Za-z_][A-Za-z0-9_]{0,23}", name):
        return None
    return "must be the name of an environment variable, such as PROVIDER_KEY, and not the key itself"


def device_fault(device: str) -> str | None:
    return None if re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device) else "must be auto, cpu, cuda or cuda:N"


def _check_name(key: Key, what: str, name: str, most_bytes: int) -> None:
    try:
        check_name(what, name, most_bytes)
    except BadInput as error:
        raise WrongSetting(key, f"cannot be used. {error}") from None


def _refuse(key: Key, fault: str | None) -> None:
    if fault:
        raise WrongSetting(key, fault)


def _check_model(name: str, model: ModelSettings) -> None:
    key = ("models", name)
    _check_name(key, "model", name, limits.MODEL_BYTES)
    _refuse((*key, "device"), device_fault(model.device))
    for setting in ("source", "draft_model", "quantize"):
        _refuse((*key, setting), "is empty" if getattr(model, setting) == "" else None)
    for provider, settings in model.providers.items():
        here = (*key, "providers", provider)
        _check_name(here, "provider", provider, limits.NAME_BYTES)
        _refuse((*here, "url"), url_fault(settings.url))
        if settings.key_env is not None:
            _refuse((*here, "key_env"), key_env_fault(settings.key_env))
        if settings.model is not None:
            _check_name((*here, "model"), "model", settings.model, limits.MODEL_BYTES)
        for index, feature in enumerate(settings.features or ()):
            if feature not in FORWARDABLE:
                raise WrongSetting((*here, "features", index), f"must be one of: {', '.join(sorted(FORWARDABLE))}")
        if settings.kinds == ():
            raise WrongSetting((*here, "kinds"), "is empty, so the provider would serve nothing")


def _check_alias(config: Config, name: str, alias: AliasSettings) -> None:
    key = ("aliases", name)
    _check_name(key, "alias", name, limits.MODEL_BYTES)
    if not (alias.split or alias.fallback):
        raise WrongSetting(key, "needs a `split` or a `fallback`")
    if alias.split and not any(alias.split.values()):
        raise WrongSetting((*key, "split"), "needs a weight above 0")
    if len(alias.split) + len(alias.fallback) > MOST_TARGETS:
        raise WrongSetting(key, f"may name up to {MOST_TARGETS} models")
    places: list[tuple[Key, str]] = [((*key, "split", target), target) for target in alias.split]
    places += [((*key, "fallback", index), target) for index, target in enumerate(alias.fallback)]
    for here, target in places:
        _check_name(here, "model", target, limits.MODEL_BYTES)
        if target != name and target in config.aliases:
            raise WrongSetting(here, f"names the alias {target!r}. An alias stands for models only, so list those")
    model = config.models.get(name)
    if model and model.providers and not config.is_model(name):
        raise WrongSetting(
            ("models", name, "providers"), "would get no jobs: the alias of this name does not list it as a model"
        )
