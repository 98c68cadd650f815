"""With a GPU these tests run on it. Without one, the same code runs on the CPU in Triton's interpreter."""

import contextlib
import dataclasses
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

from jetfarm.workers.engines.torch import hardware
from jetfarm.workers.engines.torch.hardware import Hardware

# `make test` installs Triton here. Torch imports it wherever it finds it, which would slow every worker's start.
TRITON_FOLDER = Path(sys.prefix, "triton")
CUDA = torch.cuda.is_available()


@pytest.fixture(scope="session")
def device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(TRITON_FOLDER)])
        if not importlib.util.find_spec("triton"):
            stop = pytest.fail if os.environ.get("JETFARM_REQUIRE_TRITON") else pytest.skip
            stop(f"Triton is neither installed nor in {TRITON_FOLDER}. On Linux, `make test` puts it there.")
        if not CUDA:
            os.environ["TRITON_INTERPRET"] = "1"  # for good: Triton defines some kernels of its own at first use
        importlib.import_module("jetfarm.workers.engines.torch.gpu.checks")
    if not CUDA:  # compiled kernels do not check their integers either, and it takes half of the interpreter's time
        builder = importlib.import_module("triton.runtime.interpreter").interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    return torch.device("cuda", torch.cuda.device_count() - 1) if CUDA else torch.device("cpu")


@pytest.fixture
def card(device):
    """The device, current on this thread. It is the last one, so that a forgotten index shows."""
    torch.manual_seed(0)
    with torch.cuda.device(device) if CUDA else contextlib.nullcontext(), torch.inference_mode():
        yield device


class Repeater:
    """Stands in for graph capture. Like a graph, a replay gets no news but what is in the buffers."""

    def __init__(self, device):
        pass

    def record(self, work):
        return work


@pytest.fixture
def start_on_card(device, start, monkeypatch):
    """Starts engines on the GPU path."""
    if not CUDA:

        def choose(options):
            found = hardware.choose_hardware(options)
            return Hardware(found.device, found.dtype, found.threads, None, False, options.quantize)

        monkeypatch.setattr("jetfarm.workers.engines.torch.assembly.choose_hardware", choose)
        monkeypatch.setattr("jetfarm.workers.engines.torch.gpu.start._takes_gpu_path", lambda hardware: True)
        monkeypatch.setattr("jetfarm.workers.engines.torch.gpu.graphs.Recorder", Repeater)
        monkeypatch.setattr("jetfarm.workers.engines.torch.gpu.graphs.SIZES", (1, 8))
        monkeypatch.setattr("jetfarm.workers.engines.torch.warm_up.measure", lambda *_, **__: {1: 1.0, 48: 1.1})
    defaults = {"device": str(device), "kv_cache_bytes": 1 << 22, "threads": 1}
    return lambda *model, **options: start(*model, **(defaults | options))
