"""A model's files, from the hub or a folder."""

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
import safetensors
import transformers
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
)

from jetfarm.workers.engines.interface import EngineFailed, Misconfigured

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_NEEDED_FILES = (
    ("config.json",),
    ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model"),
    ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# A model may lack these, so a cache without them is whole only if it knows that.
_OPTIONAL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class ModelFiles:
    def __init__(self, name: str, needs_weights: bool = True) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self.name = name
        self._is_folder = Path(name).is_dir()
        if not self._is_folder and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise Misconfigured(
                f"There is no folder {name}. Give a model's folder, or its name on the Hugging Face hub."
            )
        self._folder = name if self._is_folder else _cached_folder(name, needs_weights)

    def settings(self) -> dict[str, Any]:
        """The raw config.json."""
        return dict(self.read(transformers.PreTrainedConfig.get_config_dict)[0])

    def holds(self, file: str) -> bool:
        """Whether the model has that file. A model that is here already is taken at its word, with no network."""
        if self._folder:
            return Path(self._folder, file).is_file()
        try:
            return self.find(file) is not None
        except EngineFailed:  # loading will say so, unless the cache can serve
            return False

    def find(self, file: str) -> Path | None:
        """Downloads the file if need be. None if the model has no such file."""
        if self._is_folder:
            return path if (path := Path(self.name, file)).is_file() else None
        if (cached := huggingface_hub.try_to_load_from_cache(self.name, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        with contextlib.suppress(CachedRepoTreeNotFoundError):
            if file not in (entry.path for entry in huggingface_hub.get_cached_repo_tree(self.name)):
                return None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except Exception as error:
            # A mirror's 404 lacks the hub's own headers, and is reported as if the network were down.
            answers = [each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)]
            if any(answer.response.status_code == 404 for answer in answers):
                return None
            raise self._failure(error, f"{file} of ") from error

    @functools.cached_property
    def stored_dtype(self) -> "torch.dtype | None":
        """That of every weight in the files, if they agree. A config's own word for it may be wrong."""
        import torch  # only here, since a dry run reads a model's files without it

        try:
            if self._folder:
                kinds = {kind for path in Path(self._folder).glob("*.safetensors") for kind in _stored_kinds(path)}
            else:
                kinds = set(huggingface_hub.get_safetensors_metadata(self.name).parameter_count)
        except Exception:  # loading will say what is wrong, if anything is
            return None
        name = _STORED_DTYPES.get(kinds.pop()) if len(kinds) == 1 else None
        return getattr(torch, name) if name else None

    def load_tokenizer(self) -> Any:
        tokenizer = self.read(transformers.AutoTokenizer.from_pretrained)
        if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
            raise Misconfigured(f"{self.name} has no usable tokenizer. It needs a tokenizer.json beside its weights.")
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        return tokenizer

    def load_weights(self, kind: Any, is_spare: Callable[[str], bool], **arguments: Any) -> Any:
        """A model of transformers' class `kind`. `is_spare` tells the weights that may go unused."""
        if self._folder:  # a download keeps its progress bar
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        model, report = self.read(
            kind.from_pretrained,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that we can name one; its own error points to a silenced report
            use_kernels=False,  # or it would fetch code from the hub, and swap layers that we have checked
            **arguments,
        )
        if misfits := sorted(name for name, *_ in report["mismatched_keys"]):
            raise Misconfigured(f"{self.name}'s weight {misfits[0]} has another shape than its config.json says.")
        if unused := sorted(key for key in report["unexpected_keys"] if not is_spare(key)):
            log.warning(
                "%s has %d weights that its config.json does not use, such as %s.", self.name, len(unused), unused[0]
            )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
            raise Misconfigured(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
        return model.eval().requires_grad_(False)

    def read(self, load: Callable[..., Any], **arguments: Any) -> Any:
        try:
            try:
                return load(self._folder or self.name, **arguments)
            except OSError:
                if self._is_folder or not self._folder:
                    raise
                return load(self.name, **arguments)  # an earlier download was cut short
        except Exception as error:  # the hub, safetensors and the tokenizers each have their own kinds
            raise self._failure(error) from error

    def _failure(self, error: Exception, part: str = "") -> EngineFailed:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
        advice = "Check its files" if self._is_folder else "Check the name, the network, and HF_TOKEN if it is gated"
        kind = Misconfigured if self._is_folder or _is_unknown(error) else EngineFailed  # the network may come back
        return kind(f"Cannot load {part}the model {self.name}: {cause}. {advice}.")


def _stored_kinds(path: Path) -> set[str]:
    with safetensors.safe_open(path, "pt") as file:
        return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118


def _is_unknown(error: BaseException | None) -> bool:
    """Whether the hub has no such model for this user. transformers wraps the hub's errors in its own."""
    while error and not isinstance(error, RepositoryNotFoundError | HFValidationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _cached_folder(name: str, needs_weights: bool) -> str | None:
    """Where a downloaded model lies. Given only its name, the hub's client goes online even for local files."""
    for choices in _NEEDED_FILES if needs_weights else _NEEDED_FILES[:-1]:
        try:
            found = [huggingface_hub.try_to_load_from_cache(name, file) for file in choices]
        except ValueError:  # not a name that the hub allows
            return None
        paths = [path for path in found if isinstance(path, str)]
        if not paths:
            return None
    folder = Path(paths[0]).parent
    unknown = {file for file in _OPTIONAL_FILES if huggingface_hub.try_to_load_from_cache(name, file) is None}
    if not needs_weights:
        unknown.discard("generation_config.json")
    settings = folder / "tokenizer_config.json"
    if settings.exists() and b'"chat_template"' in settings.read_bytes():
        unknown.discard("chat_template.jinja")
    config = folder / "config.json"
    classifies = config.exists() and b'ForSequenceClassification"' in config.read_bytes()
    if classifies or (folder / "modules.json").exists():  # it does not generate, so nobody asks after these
        unknown -= {"generation_config.json", "chat_template.jinja"}
    return None if unknown else str(folder)
