"""A short mark that changes when a model's files do, and is the same for a copy on another machine."""

import hashlib
from pathlib import Path

WHOLE_BYTES = 64 * 1024 * 1024  # a larger file is sampled
SAMPLES = 1024
SAMPLE_BYTES = 4096

_PATTERNS = ("*.safetensors", "*.bin", "*.gguf", "*.jinja", "*.json", "*.model", "vocab.*", "merges.txt")


def files_mark(source: str) -> str:
    """Of a folder, or of the hub's commit that is downloaded. Empty if neither can be read."""
    try:
        return _folder_mark(Path(source)) if Path(source).is_dir() else _commit(source)
    except (OSError, ValueError, ImportError):
        return ""


def _commit(name: str) -> str:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(name, "config.json")
    return Path(path).parent.name if isinstance(path, str) else ""


def _folder_mark(folder: Path) -> str:
    mark = hashlib.sha256()
    own = [path for pattern in _PATTERNS for path in folder.glob(pattern)]
    modules = folder.glob("[0-9]_*/*")  # an embedding model's pooling and projections
    for path in sorted(path for path in {*own, *modules} if path.is_file()):
        size = path.stat().st_size
        mark.update(f"{path.relative_to(folder)}\0{size}\0".encode(errors="surrogateescape"))
        with path.open("rb") as file:
            if size <= WHOLE_BYTES:
                mark.update(hashlib.file_digest(file, "sha256").digest())
                continue
            for sample in range(SAMPLES):
                file.seek((size - SAMPLE_BYTES) * sample // (SAMPLES - 1))
                mark.update(file.read(SAMPLE_BYTES))
    return mark.hexdigest()
