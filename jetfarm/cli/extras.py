"""Naming the extra that a command needs, in place of an ImportError."""

import importlib.util

from jetfarm.errors import JetfarmError

GATEWAY = ("fastapi", "uvicorn")
_ENGINES = {
    "torch": ("torch", "torch", "transformers"),
    "vllm": ("vllm", "vllm"),
    "upstream": ("server", "aiohttp"),
}


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise JetfarmError(
            f"This needs {missing[0]}, which comes with jetfarm's `{extra}` extra: "
            f"run `pip install '.[{extra}]'` in jetfarm's folder."
        )


def require_engine(engine: str) -> None:
    require(*_ENGINES[engine], "prometheus_client")


def require_farm(engines: set[str]) -> None:
    """One message names all that a whole farm with these engines needs."""
    extras = sorted({"server", *(_ENGINES[engine][0] for engine in engines)})
    modules = [module for engine in sorted(engines) for module in _ENGINES[engine][1:]]
    require(",".join(extras).replace("server,torch", "all"), "sqlalchemy", "prometheus_client", *modules)
