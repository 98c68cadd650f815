"""What the benchmarks' commands share: naming the machine, fetching a model, the record and the exit status."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from jetfarm.errors import JetfarmError


def cpu_name() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        # A virtual machine often hides the product's name, and then only these numbers tell the generation.
        if {"model name", "cpu family", "model"} <= fields.keys():
            return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def fetch(model: str) -> Path:
    """Its folder. Call this early, so that no clock runs during a download."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.safetensors"]
    with suppress(OSError):
        folder = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=True))
        if any(folder.glob("*.safetensors")):
            return folder
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except OSError as error:
        raise JetfarmError(f"Cannot download {model}: {error}") from error


def write_record(path: Path, record: object) -> None:
    """Whole or not at all, so that an interrupt spares the record written before."""
    draft = path.with_name(f"{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(record), indent=1))
        draft.replace(path)
    except OSError as error:
        raise JetfarmError(f"Cannot write the record {path}: {error.strerror}. Give another --json.") from error


def exit_with_verdict(run: Callable[[], bool]) -> NoReturn:
    """`run` returns whether every target was met."""
    try:
        met = run()
    except JetfarmError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if met else 1)
