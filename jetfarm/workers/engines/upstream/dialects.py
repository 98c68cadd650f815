"""How the providers differ. docs/upstream.md has the sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jetfarm.protocol import limits
from jetfarm.protocol.features import FORWARDABLE

_PENALTIES = {"presence_penalty", "frequency_penalty"}
_FILTERS = {"top_k", "min_p", "repetition_penalty"}
_SHAPES = {"response_format", "tools"}
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0}


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    hosts: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ("chat", "completion", "embed")  # that it may have; few models have them all
    features: frozenset[str] = frozenset({"late_system"})
    # Sent with every generation, unless the job says otherwise: the server's own defaults are not OpenAI's.
    defaults: Mapping[str, object] = field(default_factory=lambda: _NEUTRAL)
    chat_limit: str = "max_tokens"
    developer_role: bool = False
    most_stops: int = 4
    blank_stops: bool = True  # whether a stop string of whitespace alone works
    cache_field: str = ""  # takes a name for the tenant
    parts_caches: bool = False  # whether that name keeps tenants' caches apart, or is only a hint
    streams_json: bool = True  # whether it takes `stream` beside a `response_format`
    lists_every_model: bool = False
    base64_vectors: bool = False


GENERIC = Dialect("generic")
OPENAI = Dialect(
    "openai",
    hosts=("api.openai.com",),
    features=FORWARDABLE - _FILTERS - {"min_tokens", "chat_scores"},
    defaults={},  # reasoning models refuse some parameters even at their defaults
    chat_limit="max_completion_tokens",
    developer_role=True,
    cache_field="prompt_cache_key",
    base64_vectors=True,
)
ANTHROPIC = Dialect(
    "anthropic",
    hosts=("api.anthropic.com",),
    kinds=("chat",),
    features=frozenset({"tools"}),
    defaults={},  # its models refuse `temperature` and `top_p` together
    most_stops=limits.STOP_STRINGS,
    blank_stops=False,
)
GROQ = Dialect(
    "groq",
    hosts=("api.groq.com",),
    kinds=("chat",),
    features=frozenset({"late_system", "high_temperature", "seed", *_SHAPES}),
    chat_limit="max_completion_tokens",
    streams_json=False,
    lists_every_model=True,
)
TOGETHER = Dialect(
    "together",
    hosts=("api.together.xyz", "api.together.ai"),
    features=frozenset({"late_system", "n", *_PENALTIES, *_FILTERS, *_SHAPES}),
    defaults={**_NEUTRAL, "repetition_penalty": 1.0},
)
FIREWORKS = Dialect(
    "fireworks",
    hosts=("api.fireworks.ai",),
    features=frozenset(
        {"late_system", "n", "seed", "logit_bias", "high_temperature", *_PENALTIES, *_FILTERS, *_SHAPES}
    ),
    # Left alone, it lowers `max_tokens` to fit the context.
    defaults={**_NEUTRAL, "top_k": 0, "context_length_exceeded_behavior": "error"},
    cache_field="prompt_cache_isolation_key",
    parts_caches=True,
)
VLLM = Dialect(
    "vllm",
    kinds=("chat", "completion", "score", "embed"),
    features=FORWARDABLE,
    # It takes whatever is left out from the model's generation_config.json.
    defaults={**_NEUTRAL, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0} | dict.fromkeys(_PENALTIES, 0.0),
    most_stops=limits.STOP_STRINGS,
    cache_field="cache_salt",
    parts_caches=True,
    lists_every_model=True,
    base64_vectors=True,
)
DIALECTS = {dialect.name: dialect for dialect in (GENERIC, OPENAI, ANTHROPIC, GROQ, TOGETHER, FIREWORKS, VLLM)}


def dialect_for(name: str, host: str) -> Dialect:
    """A vLLM server has no host to be known by: its list of models gives it away later."""
    if name != "auto":
        return DIALECTS[name]
    for dialect in DIALECTS.values():
        if any(host == known or host.endswith(f".{known}") for known in dialect.hosts):
            return dialect
    return GENERIC


@dataclass(frozen=True, slots=True)
class Profile:
    """What one endpoint does for one model."""

    model: str  # the provider's name for it
    dialect: Dialect
    kinds: tuple[str, ...]
    features: frozenset[str]
    context_tokens: int | None
    reports_cached: bool
    opening: tuple[int, ...] = ()  # what its tokenizer puts before any text; only scoring needs it
    answer_gap: str = ""  # what its chat template puts between the generation prompt and an answer; likewise
