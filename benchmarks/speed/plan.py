"""The benchmark's parts, and which measurements each needs. Parts that need the same one share it."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.workloads import MODEL, RECIPES, Row

FIXED_CACHE_TOKENS = 8192  # few enough that the 256 rows of classify already touch them all

# A side is one way to start a farm. These are its flags.
SIDES: dict[str, tuple[str, ...]] = {
    "default": (),
    "off": ("--speculation", "off"),
    "draft": ("--draft-model", MODEL),
    "int8": ("--quantize", "int8"),
    "int4": ("--quantize", "int4", "--speculation", "off"),
    "fixed-cache": (),
}

# A session is one vLLM process. The large model's are eager: its time goes to products that compiling leaves alone.
_EAGER: Row = {"enforce_eager": True}
_NGRAM: Row = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
SESSIONS: dict[str, Row] = {
    "compiled": {},
    "eager": _EAGER,  # after another, so that its start-up is timed with vLLM's files in the page cache
    "default-block": _EAGER | {"block_size": None},
    "large-eager": _EAGER,
    "ngram": _EAGER | {"speculative_config": _NGRAM},
    "suffix": _EAGER | {"speculative_config": {"method": "suffix", "num_speculative_tokens": 16}},
    "draft": _EAGER | {"speculative_config": {"method": "draft_model", "model": MODEL, "num_speculative_tokens": 4}},
}
MODES = ("compiled", "eager")


@dataclass(frozen=True)
class Part:
    sides: dict[str, tuple[str, ...]]  # by workload
    sessions: tuple[str, ...] = ()  # which run the same workloads
    rounds: int = 1  # for each repeat


def _batch(name: str) -> Part:
    return Part({name: ("default",)}, (*MODES, "default-block"))


PARTS = {
    "classify": _batch("classify"),
    "generate": _batch("generate"),
    "tenants": _batch("tenants"),
    "score": _batch("score"),
    "edit": Part({"edit": ("default", "off")}, ("ngram", "suffix")),
    "converse": Part({"converse": ("draft", "off")}, ("draft",)),
    "full-batch": Part({"generate": ("default", "off")}, rounds=2),
    "hot": Part({"hot": ("draft", "off")}),
    "int8": Part({"generate": ("default", "int8"), "passages": ("default", "int8")}),
    "int4": Part({"converse": ("off", "int4"), "large-passages": ("off", "int4")}),
    "large": Part({"large": ("default",)}, ("large-eager",)),
    "long": Part({"long": ("default",)}, ("compiled",)),
    "scale": Part({"classify": ("fixed-cache",), "tenfold": ("fixed-cache",)}),
}


@dataclass(frozen=True)
class Trial:
    """One workload on every side that runs it."""

    workload: str
    sides: tuple[str, ...]
    rounds: int


def trials(parts: Iterable[str], repeats: int) -> list[Trial]:
    chosen, found = [PARTS[name] for name in parts], []
    for workload in RECIPES:
        if wanting := [part for part in chosen if workload in part.sides]:
            sides = tuple(side for side in SIDES if any(side in part.sides[workload] for part in wanting))
            found.append(Trial(workload, sides, repeats * max(part.rounds for part in wanting)))
    return found


def sessions(parts: Iterable[str]) -> dict[str, list[str]]:
    """Each one's workloads."""
    chosen = [PARTS[name] for name in parts]
    wanted = {name: [each for part in chosen if name in part.sessions for each in part.sides] for name in SESSIONS}
    return {name: workloads for name, workloads in wanted.items() if workloads}
