"""How a model turns its tokens' states into a vector or a score, as its sentence-transformers files say."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from jetfarm.workers.engines.interface import EngineFailed, Misconfigured

log = logging.getLogger(__name__)

S = TypeVar("S")
Positive = Annotated[int, msgspec.Meta(ge=1)]
Find = Callable[[str], Path | None]  # a file of the model, or None; raises EngineFailed if there is no telling

# In the order in which the old spelling joins them.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VECTOR = "sentence_embedding"
_LATER_MODULES = ("Dense", "LayerNorm", "Normalize", "Dropout")
_SETTINGS_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "xlm-roberta")]
# Of the first module's settings: those that are read or leave `encode`'s vectors alone, and those with one right value.
_HARMLESS = ("max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length")
_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_USUAL_FOR_PAIRS = {
    "transformer_task": "sequence-classification",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The package has moved its classes between releases. Anyone else's keep their whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Text(msgspec.Struct):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False


class _Pooling(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Whole(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None
    activation_fn: str | None = None

    def prompt(self, name: str) -> str:
        if self.default_prompt_name is not None and self.default_prompt_name not in self.prompts:
            raise Misconfigured(
                f"{name} names {self.default_prompt_name!r} as its default prompt, but has no such one."
            )
        return self.prompts.get(self.default_prompt_name or "") or ""


class _Later(msgspec.Struct):
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    module_input_name: str = _VECTOR
    module_output_name: str | None = None


@dataclass(frozen=True, slots=True)
class Module:
    """One that follows the pooling."""

    kind: str  # Dense, LayerNorm or Normalize
    weights: Path | None = None
    activation: str = ""
    residual: bool = False


@dataclass(frozen=True, slots=True)
class Recipe:
    modes: tuple[str, ...] = ("mean",)  # their vectors are joined
    modules: tuple[Module, ...] = ()
    context_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""  # goes before every text
    pools_prompt: bool = True
    dimensions: int | None = None  # only so many are kept
    score_activation: str = ""  # only a cross-encoder has one: the name of a class in torch.nn


def read_recipe(name: str, find: Find) -> Recipe:
    """Refuses whatever would make our vectors differ from those of sentence-transformers."""
    files = _Files(name, find)
    if (listing := find("modules.json")) is None:
        log.warning("%s has no modules.json, so its vector is the mean of its tokens, and is not normalised.", name)
        return Recipe()
    modules = files.decode(listing, list[_Module])
    whole = files.optional(["config_sentence_transformers.json"], _Whole) or _Whole()
    if whole.model_type == "CrossEncoder":
        raise beyond(name, "is a CrossEncoder whose model is no sequence classifier", reranks=True)
    if whole.model_type != "SentenceTransformer":
        raise beyond(name, f"is a {whole.model_type}")
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_LATER_MODULES):
        raise Misconfigured(
            f"{name} has the modules {', '.join(kinds) or '(none)'}. The torch engine runs a Transformer, "
            f"a Pooling, and then any of: {', '.join(_LATER_MODULES)}. Use another model, or try --engine vllm."
        )
    if modules[0].path not in ("", "."):
        raise beyond(name, f"keeps its Transformer in the folder {modules[0].path}")
    text, (modes, pools_prompt) = files.text(), files.pooling(modules[1])
    return Recipe(
        modes,
        tuple(files.later(module) for module in modules[2:] if module.kind != "Dropout"),
        text.max_seq_length,
        text.do_lower_case,
        whole.prompt(name),
        pools_prompt,
        whole.truncate_dim,
    )


def read_pair_recipe(name: str, find: Find, settings: dict[str, Any]) -> Recipe:
    """A sequence classifier's, whose config.json is `settings`. Its scores are to be those of a CrossEncoder."""
    files, text, whole = _Files(name, find), _Text(), _Whole()
    modules = files.optional(["modules.json"], list[_Module])
    saved = files.optional(["config_sentence_transformers.json"], _Whole) if modules is not None else None
    if modules is not None and saved and saved.model_type == "CrossEncoder":  # it passes over another class's files
        if [(module.kind, module.path.strip(".")) for module in modules] != [("Transformer", "")]:
            listed = ", ".join(module.kind for module in modules) or "(none)"
            raise beyond(name, f"has the modules {listed}, and not one Transformer in its own folder", reranks=True)
        text, whole = files.text(reranks=True), saved
    in_config = settings.get("sentence_transformers")
    if isinstance(in_config, dict) and "activation_fn" in in_config:
        older = in_config["activation_fn"]
    else:
        older = settings.get("sbert_ce_default_activation_function")
    path = str(whole.activation_fn or older or "torch.nn.Sigmoid")
    if not (activation := activation_named(path)):
        raise beyond(name, f"has the activation {path:.200}", reranks=True)
    return Recipe((), (), text.max_seq_length, text.do_lower_case, whole.prompt(name), score_activation=activation)


def activation_named(path: str) -> str | None:
    """Its class in torch.nn, if it is one that we run."""
    kind = path.rpartition(".")[2]
    return kind if path.startswith("torch.nn.") and kind in _ACTIVATIONS else None


def beyond(name: str, trait: str, reranks: bool = False) -> Misconfigured:
    if reranks:
        return Misconfigured(f"{name} {trait}, which the torch engine cannot rerank with. Use another cross-encoder.")
    return Misconfigured(f"{name} {trait}, which the torch engine cannot embed with. Try --engine vllm.")


class _Files:
    def __init__(self, name: str, find: Find) -> None:
        self._name = name
        self._find = find

    def text(self, reranks: bool = False) -> _Text:
        usual = _USUAL_FOR_PAIRS if reranks else _USUAL
        for key, value in (self.optional(_SETTINGS_FILES, dict[str, Any]) or {}).items():
            if value and key not in _HARMLESS and value != usual.get(key):
                raise beyond(self._name, f"sets {key} to {value!r:.200} for its Transformer", reranks)
        return self.optional(_SETTINGS_FILES, _Text) or _Text()

    def pooling(self, module: _Module) -> tuple[tuple[str, ...], bool]:
        path = self._required(module, "config.json")
        new, old = self.decode(path, _Pooling), self.decode(path, dict[str, Any])
        named = [new.pooling_mode] if isinstance(new.pooling_mode, str) else new.pooling_mode
        modes = named or [mode for key, mode in _MODES.items() if old.get(key)] or ["mean"]
        if unknown := [mode for mode in modes if mode not in _MODES.values()]:
            raise beyond(self._name, f"has the pooling mode {unknown[0]!r}")
        return tuple(modes), new.include_prompt

    def later(self, module: _Module) -> Module:
        if module.kind == "Normalize":
            settings, weights = self.optional([self._within(module, "config.json")], _Later) or _Later(), None
        else:
            settings = self.decode(self._required(module, "config.json"), _Later)
            weights = self._first([self._within(module, "model.safetensors")])
            weights = weights or self._required(module, "pytorch_model.bin")
        if others := {settings.module_input_name, settings.module_output_name or _VECTOR} - {_VECTOR}:
            raise beyond(self._name, f"has a {module.kind} module for {min(others)}")
        return Module(module.kind, weights, settings.activation_function, settings.use_residual)

    def optional(self, choices: list[str], kind: type[S]) -> S | None:
        path = self._first(choices)
        return None if path is None else self.decode(path, kind)

    def decode(self, path: Path, kind: type[S]) -> S:
        try:
            return msgspec.json.decode(path.read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError) as error:
            raise Misconfigured(f"Cannot read {path}: {error}. Correct it, or download {self._name} again.") from None

    def _first(self, choices: list[str]) -> Path | None:
        """The cache may have no note that a model lacks a file, and that must not keep it from starting offline."""
        for file in choices:
            try:
                if path := self._find(file):
                    return path
            except EngineFailed as error:
                log.warning("%s Going on as if it had no such file.", error)
        return None

    def _required(self, module: _Module, file: str) -> Path:
        if (path := self._find(self._within(module, file))) is None:
            raise Misconfigured(f"{self._name} lacks the files of its {module.kind} module, in {module.path}/.")
        return path

    def _within(self, module: _Module, file: str) -> str:
        path = Path(module.path, file)
        if path.is_absolute() or ".." in path.parts:
            raise Misconfigured(f"{self._name}'s modules.json points outside the model, to {module.path}.")
        return path.as_posix()
