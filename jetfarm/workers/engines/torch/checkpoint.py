"""A model's files, from the hub or a folder: checked first, and loaded only if the engine can run them."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

from jetfarm.workers.engines.interface import EngineFailed, Misconfigured
from jetfarm.workers.engines.torch import families
from jetfarm.workers.engines.torch.attention import plugged_attention

log = logging.getLogger(__name__)

# Where a Gemma 3 that also reads images keeps its text model, as published and as transformers holds it.
_TEXT_MODEL_KEYS = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")
_STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_NEEDED_FILES = (
    ("config.json",),
    ("tokenizer.json", "tokenizer.model", "vocab.json"),
    ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# A model may lack these, so a cache without them is whole only if it knows that.
_OPTIONAL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class Checkpoint:
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.AttentionInterface.register("jetfarm", plugged_attention)
        self.name = name
        self._is_folder = Path(name).is_dir()
        if not self._is_folder and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise Misconfigured(
                f"There is no folder {name}. Give a model's folder, or its name on the Hugging Face hub."
            )
        self._folder = name if self._is_folder else _cached_folder(name)
        settings, _ = self._read(transformers.PreTrainedConfig.get_config_dict)
        families.check_settings(name, settings)
        whole = self._read(transformers.AutoConfig.from_pretrained)
        self.config = families.text_config(name, whole)
        self._reads_images = self.config is not whole
        self._class = getattr(transformers, families.FAMILIES[self.config.model_type])
        self.shape = families.attention_shape(name, self.config)

    @functools.cached_property
    def stored_dtype(self) -> torch.dtype | None:
        """That of every weight in the files, if they agree. A config's own word for it may be wrong."""
        try:
            if self._folder:
                kinds = {kind for path in Path(self._folder).glob("*.safetensors") for kind in _stored_kinds(path)}
            else:
                kinds = set(huggingface_hub.get_safetensors_metadata(self.name).parameter_count)
        except Exception:  # loading will say what is wrong, if anything is
            return None
        return _STORED_DTYPES.get(kinds.pop()) if len(kinds) == 1 else None

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in self._class(self.config).parameters())

    def load_tokenizer(self) -> Any:
        tokenizer = self._read(transformers.AutoTokenizer.from_pretrained)
        if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
            raise Misconfigured(f"{self.name} has no usable tokenizer. It needs a tokenizer.json beside its weights.")
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        return tokenizer

    def load_model(self, dtype: torch.dtype) -> Any:
        families.check_dtype(self.name, self.config, dtype)
        if self._folder:  # a download keeps its progress bar
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        model, report = self._read(
            self._class.from_pretrained,
            config=self.config,
            key_mapping=_TEXT_MODEL_KEYS if self._reads_images else None,
            dtype=dtype,
            attn_implementation="jetfarm",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that we can name one; its own error points to a silenced report
        )
        if misfits := sorted(name for name, *_ in report["mismatched_keys"]):
            raise Misconfigured(f"{self.name}'s weight {misfits[0]} has another shape than its config.json says.")
        if unused := sorted(
            key for key in report["unexpected_keys"] if not key.removeprefix("model.").startswith(_IMAGE_PARTS)
        ):
            log.warning(
                "%s has %d weights that its config.json does not use, such as %s.", self.name, len(unused), unused[0]
            )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
            raise Misconfigured(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
        return model.eval().requires_grad_(False)

    def end_tokens(self, model: Any, tokenizer: Any) -> list[int]:
        """The generation config's; failing that the model's or the tokenizer's, or no answer would ever end."""
        if self._folder and Path(self._folder, "generation_config.json").exists():
            self._read(transformers.GenerationConfig.from_pretrained)  # loading the model passes over a broken one
        for holder in (model.generation_config, model.config, tokenizer):
            if (ends := getattr(holder, "eos_token_id", None)) not in (None, []):
                return [ends] if isinstance(ends, int) else list(ends or ())
        return []

    def _read(self, load: Callable[..., Any], **arguments: Any) -> Any:
        try:
            try:
                return load(self._folder or self.name, **arguments)
            except OSError:
                if self._is_folder or not self._folder:
                    raise
                return load(self.name, **arguments)  # an earlier download was cut short
        except Exception as error:  # the hub, safetensors and the tokenizers each have their own kinds
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
            advice = (
                "Check its files" if self._is_folder else "Check the name, the network, and HF_TOKEN if it is gated"
            )
            kind = Misconfigured if self._is_folder or _is_unknown(error) else EngineFailed  # the network may come back
            raise kind(f"Cannot load the model {self.name}: {cause}. {advice}.") from error


def _stored_kinds(path: Path) -> set[str]:
    with safetensors.safe_open(path, "pt") as file:
        return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118


def _is_unknown(error: BaseException | None) -> bool:
    """Whether the hub has no such model for this user. transformers wraps the hub's errors in its own."""
    while error and not isinstance(error, RepositoryNotFoundError | HFValidationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _cached_folder(name: str) -> str | None:
    """Where a downloaded model lies. Given only its name, the hub's client goes online even for local files."""
    for choices in _NEEDED_FILES:
        try:
            found = [huggingface_hub.try_to_load_from_cache(name, file) for file in choices]
        except ValueError:  # not a name that the hub allows
            return None
        paths = [path for path in found if isinstance(path, str)]
        if not paths:
            return None
    folder = Path(paths[0]).parent
    unknown = {file for file in _OPTIONAL_FILES if huggingface_hub.try_to_load_from_cache(name, file) is None}
    settings = folder / "tokenizer_config.json"
    if settings.exists() and b'"chat_template"' in settings.read_bytes():
        unknown.discard("chat_template.jinja")
    return None if unknown else str(folder)
