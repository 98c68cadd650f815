"""LiteLLM's proxy, in a venv of its own, with nothing on that a request can do without."""

import asyncio
import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Sequence

import filelock
import platformdirs
import psutil

from benchmarks.gateway.clients import Endpoint
from benchmarks.load.jobs import MODEL
from benchmarks.load.processes import Failed, Processes, free_port

PACKAGE = "litellm[proxy]==1.108.22"
VENV = platformdirs.user_cache_path("jetfarm") / "litellm-venv"
START_S = 240
REST_S = 1.0

# Without these it fetches each list from its makers' hosts.
_OWN_COPIES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_ENVIRONMENT = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in _OWN_COPIES},
    "LITELLM_TELEMETRY_DISABLED": "True",
    "EXPERIMENTAL_OPENAI_BASE_LLM_HTTP_HANDLER": "True",  # skips OpenAI's SDK
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DISABLE_ADMIN_UI": "True",
}


def install() -> None:
    VENV.parent.mkdir(parents=True, exist_ok=True)
    marker = VENV / ".installed"
    with filelock.FileLock(VENV.with_suffix(".lock")):
        if marker.exists() and marker.read_text() == PACKAGE:
            return
        print(f"Installing {PACKAGE} in {VENV}.", flush=True)
        pip = (VENV / "bin" / "python", "-m", "pip", "--quiet", "--disable-pip-version-check")
        try:
            subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
            subprocess.run(
                [*pip, "install", "--no-compile", PACKAGE, "httptools"], check=True
            )  # uvicorn's faster parser
        except subprocess.CalledProcessError:
            raise Failed(f"Cannot install {PACKAGE}; the cause is above.") from None
        marker.write_text(PACKAGE)


def _settings(backend_port: int, key: str) -> dict[str, object]:
    # Under a name from its own price list: a price in the config is registered anew at every request.
    route = {"model": "openai/gpt-4o-mini", "api_base": f"http://127.0.0.1:{backend_port}/v1", "api_key": "none"}
    return {
        "model_list": [{"model_name": MODEL, "litellm_params": route}],
        "litellm_settings": {"num_retries": 0, "callbacks": [], "turn_off_message_logging": True},
        "router_settings": {"routing_strategy": "simple-shuffle", "disable_cooldowns": True},
        "general_settings": {"master_key": key, "disable_spend_logs": True, "disable_error_logs": True},
    }


async def _answering(processes: Processes, endpoint: Endpoint) -> None:
    """It logs no start at this level, and one worker may answer while another still loads: so wait until all rest."""
    while True:
        before_s = processes.family_cpu_s(endpoint.name)
        await asyncio.sleep(REST_S)
        resting = processes.family_cpu_s(endpoint.name) - before_s < REST_S / 10
        # Its own socket, since another program may have taken the port during its long start.
        if resting and _listens(processes.running[endpoint.name], endpoint.port):
            return


def _listens(process: psutil.Process, port: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        sockets = [each for member in (process, *process.children()) for each in member.net_connections("tcp")]
        return any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) for each in sockets)
    return False


async def start(processes: Processes, backend_port: int, workers: Sequence[int]) -> list[Endpoint]:
    """A proxy with each number of worker processes."""
    key, config = f"sk-{secrets.token_hex(24)}", processes.folder / "litellm.yaml"
    config.write_text(json.dumps(_settings(backend_port, key)))
    # It gets none of the developer's own variables, which may name a provider, a database or a collector.
    env = {"PATH": os.defpath, "HOME": str(processes.folder), **_ENVIRONMENT}
    endpoints = {count: Endpoint(f"LiteLLM x{count}", free_port(), key) for count in workers}
    for count, endpoint in endpoints.items():
        flags = ("--host=127.0.0.1", f"--port={endpoint.port}", f"--config={config}", f"--num_workers={count}")
        patience = (f"--timeout_worker_healthcheck={START_S}", f"--keepalive_timeout={START_S}")
        processes.start(endpoint.name, VENV / "bin" / "litellm", *flags, *patience, env=env)
    for endpoint in endpoints.values():
        await processes.watching(_answering(processes, endpoint), f"the start of {endpoint.name}", START_S)
    return list(endpoints.values())
