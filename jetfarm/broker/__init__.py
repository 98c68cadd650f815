"""NATS behind our own verbs. No other package imports nats."""

import importlib
import importlib.util
import sys
import types


def _import_nats() -> None:
    """nats-py imports aiohttp, which takes a quarter of a command's start, and uses it only for ws:// URLs."""
    if "aiohttp" in sys.modules or not importlib.util.find_spec("aiohttp"):
        return
    later = sys.modules["aiohttp"] = types.ModuleType("aiohttp")
    try:
        importlib.import_module("nats")
    finally:
        del sys.modules["aiohttp"]
    vars(later)["__getattr__"] = lambda name: getattr(importlib.import_module("aiohttp"), name)


_import_nats()
