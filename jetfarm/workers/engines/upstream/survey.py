"""What can be learned of an endpoint free of charge: whether the settings are right, and what it serves."""

import difflib
import logging
from dataclasses import replace
from urllib.parse import quote

from jetfarm.config import ProviderSettings
from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.upstream import payloads, scoring, wire
from jetfarm.workers.engines.upstream.dialects import ANTHROPIC, OPENAI, VLLM, Dialect, Profile
from jetfarm.workers.engines.upstream.endpoint import Endpoint
from jetfarm.workers.engines.upstream.faults import Blame, Fault

log = logging.getLogger(__name__)

_NO_INPUT: dict[str, dict[str, object]] = {"chat": {"messages": []}, "embed": {"input": []}}


def assume(model: str, settings: ProviderSettings, dialect: Dialect) -> Profile:
    """From the settings alone."""
    model = settings.model or model
    features = dialect.features if settings.features is None else frozenset(settings.features)
    reports_cached = dialect.parts_caches or settings.share_cache_hits
    kinds = settings.kinds or _usual_kinds(model, dialect)
    return Profile(model, dialect, kinds, features, settings.context_tokens, reports_cached)


def check_kinds(profile: Profile) -> None:
    if lacking := [kind for kind in profile.kinds if kind not in profile.dialect.kinds]:
        raise Misconfigured(
            f"The provider's `kinds` has {lacking[0]!r}, but the dialect {profile.dialect.name!r} serves only: "
            f"{', '.join(profile.dialect.kinds)}. Take it out, or set `dialect`."
        )


async def survey(endpoint: Endpoint, settings: ProviderSettings, profile: Profile) -> Profile:
    """Raises Fault if the provider is down or the settings are wrong, or Misconfigured."""
    models = await _models(endpoint, profile)
    if settings.dialect == "auto" and any(model.owned_by == "vllm" for model in models):
        profile = assume(profile.model, settings, VLLM)
    check_kinds(profile)
    # Anthropic was asked for this one model, and answers with the one that an alias stands for.
    listed = [model for model in models if model.id == profile.model or profile.dialect is ANTHROPIC]
    if listed:
        lengths = [length for length in (profile.context_tokens, listed[0].context_tokens) if length]
        profile = replace(profile, context_tokens=min(lengths, default=None))
    elif models and profile.dialect.lists_every_model:
        near = difflib.get_close_matches(profile.model, [model.id for model in models], 5, 0)
        raise Fault(Blame.SETTINGS, f"no model {profile.model!r} is listed; the nearest are {', '.join(near)}")
    else:
        await _knock(endpoint, profile)
        log.info("The provider does not list the model %r, so the first job will tell if it has it.", profile.model)
    if profile.dialect is VLLM and listed:
        return await _vllm_kinds(endpoint, settings, profile)
    return profile


def _usual_kinds(model: str, dialect: Dialect) -> tuple[str, ...]:
    if "embed" in model.lower() and "embed" in dialect.kinds:
        return ("embed",)
    return ("chat", "completion") if dialect is VLLM else ("chat",)


async def _models(endpoint: Endpoint, profile: Profile) -> list[wire.Model]:
    """Empty if it will not say: not every server has the list, and not every key may read it."""
    single = profile.dialect in (ANTHROPIC, OPENAI)
    try:
        data = await endpoint.get(f"models/{quote(profile.model, safe=':')}" if single else "models")
    except Fault as fault:
        wrong_key = fault.status == 401 and "scope" not in fault.cause
        no_model = single and fault.status == 404 and profile.model in fault.cause and "models/" not in fault.cause
        if wrong_key or no_model or fault.blame not in (Blame.SETTINGS, Blame.JOB):
            raise
        return []
    try:
        if single:
            return [wire.decode(data, wire.Model)]
        # Together sends the bare list.
        return wire.decode(b'{"data":%b}' % data if data.lstrip().startswith(b"[") else data, wire.Models).data
    except Fault:
        return []


async def _knock(endpoint: Endpoint, profile: Profile) -> None:
    """A request with no input is refused, and so is free. How it is refused tells of the key, path and model."""
    kind = profile.kinds[0]
    payload = {"model": profile.model, **_NO_INPUT.get(kind, {"prompt": [], "max_tokens": 1})}
    try:
        await endpoint.post(payloads.PATHS[kind], payload, wire.Reply)
    except Fault as fault:
        if fault.blame is Blame.SETTINGS:
            raise


async def _vllm_kinds(endpoint: Endpoint, settings: ProviderSettings, profile: Profile) -> Profile:
    """A vLLM server has routes only for what its model does."""
    kinds = [kind for kind in settings.kinds or VLLM.kinds if await _has_route(endpoint, payloads.PATHS[kind])]
    if "score" in kinds:
        try:
            profile = replace(profile, opening=await scoring.find_opening(endpoint, profile.model))
        except Fault as fault:
            if fault.blame not in (Blame.SETTINGS, Blame.JOB):
                raise
            kinds.remove("score")  # a proxy in front of it passes only /v1
    if "score" in kinds and "chat_scores" in profile.features:
        try:
            profile = replace(profile, answer_gap=await scoring.find_answer_gap(endpoint, profile))
        except Fault as fault:
            if fault.blame not in (Blame.SETTINGS, Blame.JOB):
                raise
            profile = replace(profile, features=profile.features - {"chat_scores"})  # such as for want of a template
    if lacking := [kind for kind in settings.kinds or () if kind not in kinds]:
        raise Misconfigured(
            f"The provider's `kinds` has {lacking[0]!r}, which the server has no route for. Take it out."
        )
    return replace(profile, kinds=tuple(kinds) or profile.kinds)


async def _has_route(endpoint: Endpoint, path: str) -> bool:
    try:
        await endpoint.get(path)
    except Fault as fault:
        if fault.blame not in (Blame.SETTINGS, Blame.JOB):
            raise
        return fault.status != 404  # 405, since it takes only POST
    return True
