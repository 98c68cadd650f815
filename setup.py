"""Builds the torch engine's CPU kernels. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "jetfarm/workers/engines/torch/csrc"

setup(
    ext_modules=[
        Extension(
            "jetfarm.workers.engines.torch._kernels",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            # No -march: each file names its own instruction set, and the choice is made at run time.
            extra_compile_args=["-std=gnu11", "-O2", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=True,  # a producer needs no compiler, and a worker falls back to torch with a warning
        )
    ]
)
