"""The programs that check the files under docker/."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from jetfarm.cli.nats_binary import cached_nats_server

ROOT = Path(__file__).resolve().parents[2]
DOCKER = ROOT / "docker"


def missing(name):
    reason = f"{name} is not installed; see CONTRIBUTING.md."
    (pytest.fail if os.environ.get("JETFARM_REQUIRE_DEPLOY_TOOLS") == "1" else pytest.skip)(reason)


def find(name):
    return shutil.which(name, path=f"{cached_nats_server().parent}{os.pathsep}{os.environ['PATH']}")


def tool(name):
    return find(name) or missing(name)


def output_of(*command, status=0, **options):
    """Standard output, or else standard error."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout or done.stderr


def copy_of_docker(folder):
    """Without the developer's own passwords."""
    return Path(shutil.copytree(DOCKER, folder / "docker", ignore=shutil.ignore_patterns(".env")))


def compose_config(folder, *flags, status=0):
    """`docker compose config`, which needs no engine. Only the folder's .env gives it variables."""
    env = {name: os.environ[name] for name in ("PATH", "HOME")}
    plugin = find("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    compose = ["docker", "compose"] if plugin else [tool("docker-compose")]
    text = output_of(*compose, *flags, "config", "--format=json", cwd=folder, env=env, status=status)
    return text if status else json.loads(text)


def flags_of(arguments):
    return dict(argument.split("=", 1) for argument in arguments if argument.startswith("--"))
