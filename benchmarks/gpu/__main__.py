"""Time the torch engine on a GPU, with random weights in the shape of an 8B Llama. It needs no network."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--quantize", choices=("int8", "int4"), nargs="+", default=(), help="also time jetfarm so")
    parser.add_argument("--vllm-python", help="a Python that has vLLM; by default this one, if it does")
    parser.add_argument("--scratch", type=Path, default=tempfile.gettempdir(), help="a folder with 17 GB free")
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to try the benchmark itself")
    options = parser.parse_args(arguments)
    if options.vllm_python and options.tiny:
        parser.error("--tiny does not run vLLM. Leave out --vllm-python.")
    if options.vllm_python and not shutil.which(options.vllm_python):
        parser.error(f"--vllm-python {options.vllm_python} is not a program.")
    try:
        import torch

        if not options.tiny and not torch.cuda.is_available():
            sys.exit(
                f"This benchmark needs a CUDA GPU, and torch {torch.__version__} in {sys.executable} sees none. "
                "Run it with a CUDA build of torch on a machine that has one, or pass --tiny to try it on the CPU."
            )
        from benchmarks.gpu.run import run
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} lacks the package {error.name}. Install it, or all of them: pip install '.[torch]'")
    run(options.tiny, options.quantize, options.vllm_python, options.scratch)


if __name__ == "__main__":
    main()
