"""The doctor's look at a model, kernel and device. It is a program, since a driver or a download can hang or crash.

python -m jetfarm.workers.engines.checkup ENGINE SCRATCH OPTIONS   prints each finding as a line of JSON
"""

import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from jetfarm.errors import JetfarmError
from jetfarm.protocol import limits
from jetfarm.protocol.findings import Finding, failed
from jetfarm.workers.engines.interface import EngineOptions

HUB_S = 10.0
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def access(name: str, scratch: str) -> Finding:
    """Whether the model's files can be had. Later look-ups of one that is not here go to `scratch`, not the cache."""
    import huggingface_hub as hub

    check, folder = "model.access", Path(name)
    if not folder.is_dir():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            return Finding(
                check, "fail", f"There is no folder {name}.", "Give a model's folder, or its name on the hub."
            )
        try:
            config = hub.try_to_load_from_cache(name, "config.json")
        except ValueError:
            config = None
        if not (isinstance(config, str) and _lack(folder := Path(config).parent) is None):
            hub.constants.HF_HUB_CACHE = scratch
            return _on_the_hub(name)
    if lack := _lack(folder):
        return Finding(check, "fail", f"{name} has no {lack}.", "Copy or download the whole model again.")
    return Finding(check, "ok", f"{name} is on this machine.")


def _lack(folder: Path) -> str | None:
    if not (folder / "config.json").is_file():
        return "config.json"
    if (weights := next((folder / file for file in WEIGHTS if (folder / file).is_file()), None)) is None:
        return "weights"
    shards = msgspec.json.decode(weights.read_bytes())["weight_map"].values() if weights.suffix == ".json" else ()
    return next((shard for shard in shards if not (folder / shard).is_file()), None)


def _on_the_hub(name: str) -> Finding:
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RepositoryNotFoundError

    check, login = "model.access", "set HF_TOKEN to a token that may read it"
    for file in WEIGHTS:  # a gated model may show its other files to anyone
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file), timeout=HUB_S)
        except GatedRepoError:
            fix = f"Accept its terms on its page on the hub, and {login}."
            return Finding(check, "fail", f"{name} is gated, and this machine has no access to it.", fix)
        except (RepositoryNotFoundError, HFValidationError):
            break
        except HfHubHTTPError as error:
            if (status := error.response.status_code) != 404:
                fix = f"Check the name, and {login}." if status in (401, 403) else "Try again later."
                return Finding(check, "fail", f"The hub answers HTTP {status} for {name}.", fix)
        except Exception as error:  # the HTTP client has its own kinds, whose texts may quote a proxy's login
            detail = f"{name} is not downloaded, and the hub cannot be reached ({type(error).__name__})."
            return Finding(
                check, "fail", detail, "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a folder."
            )
        else:
            return Finding(check, "ok", f"{name} is on the hub, and a worker will download it.")
    fix = f"Check the name. If the model is private, {login}."
    return Finding(check, "fail", f"The hub has no model {name} with weights that transformers can read.", fix)


def _vllm(options: EngineOptions) -> Iterator[Finding]:
    from vllm.platforms import current_platform

    from jetfarm.workers.engines.vllm.launch import check_device

    try:
        check_device(options.device, current_platform.device_type)
        yield Finding("device", "ok", f"This build of vLLM runs on {current_platform.device_type}.")
    except JetfarmError as error:
        yield failed("device", error, "Use --device auto.")
    yield Finding("model.support", "skip", "vLLM checks the architecture, memory and its kernels when it starts.")


def examine(engine: str, scratch: str, options: EngineOptions) -> Iterator[Finding]:
    found = [access(name, scratch) for name in (options.model, options.draft_model) if name]
    yield from found
    if engine == "vllm":
        yield from _vllm(options)
    else:
        from jetfarm.workers.engines.torch import checkup

        yield from checkup.examine(options, with_model=bool(options.model) and all(f.status == "ok" for f in found))


def main() -> None:
    engine, scratch, options = sys.argv[1:]
    out = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # libraries print too
    logging.disable()
    try:
        for finding in examine(engine, scratch, msgspec.json.decode(options, type=EngineOptions)):
            out.write(msgspec.json.encode(finding) + b"\n")
    except Exception as error:  # a broken install or a broken file can raise anything
        detail = f"The check failed with {error!r}."[: limits.ERROR_CHARS]
        fix = f"Check the model's files, or install the {engine} extra again."
        out.write(msgspec.json.encode(Finding("engine", "fail", detail, fix)) + b"\n")
    os._exit(0)  # taking torch down takes a second


if __name__ == "__main__":
    main()
