"""Dockerfiles, read and built with no engine. `python -m tests.docker.images CONTEXT FOLDER` builds two there.

An image becomes a folder that stands for its root. Steps that need root are left out; the others run as written.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NEED_ROOT = ("apt-get ", "useradd ")
PREFIX = "opt/jetfarm"


class Dockerfile:
    def __init__(self, path):
        self.name = Path(path).stem
        lines = Path(path).read_text().replace("\\\n", " ").splitlines()
        self.steps = [tuple(line.split(None, 1)) for line in lines if line and not line.startswith("#")]

    def __getitem__(self, instruction):
        return dict(self.steps)[instruction]

    @property
    def entrypoint(self):
        return json.loads(self["ENTRYPOINT"])

    @property
    def health_check(self):
        return json.loads(self["HEALTHCHECK"].partition(" CMD ")[2])

    def build(self, context, root):
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        env |= {"CC": "false", "PIP_COMPILE": "0"}  # the base has no compiler
        root.mkdir(parents=True)
        for instruction, text in self.steps:
            text = re.sub(r"(?<![\w/])/(opt|usr/src)/", rf"{root}/\1/", text)
            if instruction == "ARG":
                assert text.startswith("TORCH_INDEX="), text
                env["TORCH_INDEX"] = root.as_uri()  # which has nothing: torch is borrowed
                borrow_torch(root / PREFIX)
            elif instruction == "ENV":
                name, _, value = text.partition("=")
                env[name] = value.replace("$PATH", env["PATH"])
            elif instruction == "COPY":
                source, destination = text.split(None, 1)
                assert source == ".", text
                copy_context(context, Path(destination))
            elif instruction == "RUN" and not text.startswith(NEED_ROOT):
                done = subprocess.run(text, shell=True, cwd=root, env=env, capture_output=True, text=True)
                assert not done.returncode, f"{self.name}: RUN {text}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
            elif instruction == "RUN" and {"gcc", "libc6-dev"} <= set(shlex.split(text)):
                del env["CC"]


def copy_context(context, destination):
    """As .dockerignore has it: nothing, then some names, less some patterns."""
    everything, *rules = re.findall(r"(?m)^[^#\n].*", (context / ".dockerignore").read_text())
    assert everything == "*"
    ignore = shutil.ignore_patterns(*(rule.removeprefix("**/") for rule in rules if not rule.startswith("!")))
    destination.mkdir(parents=True)
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (context / name).is_dir():
            shutil.copytree(context / name, destination / name, ignore=ignore)
        else:
            shutil.copy(context / name, destination)


def borrow_torch(venv):
    """Only torch and its GPU libraries. The rest is installed, so that a dependency missing from an extra shows."""
    theirs = Path(sysconfig.get_path("platlib", "venv", {"platbase": str(venv)}))
    for entry in Path(sysconfig.get_path("platlib")).iterdir():
        if entry.name.startswith(("torch", "functorch", "nvidia", "triton")):
            (theirs / entry.name).symlink_to(entry)


def main():
    context, folder = (Path(each).resolve() for each in sys.argv[1:])
    with ThreadPoolExecutor() as pool:
        dockerfiles = [Dockerfile(context / "docker" / f"{name}.Dockerfile") for name in ("services", "worker-cpu")]
        list(pool.map(lambda dockerfile: dockerfile.build(context, folder / dockerfile.name), dockerfiles))


if __name__ == "__main__":
    main()
