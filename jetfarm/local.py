"""`run`, `score` and `embed` as plain functions, which find or start a farm as the commands do."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.farms import farm_for
from jetfarm.cli.place import Place
from jetfarm.ingest.bulk.frames import EmbedKeywords, RunKeywords, ScoreKeywords, Verb, run_frame
from jetfarm.protocol.subjects import DEFAULT_TENANT

_WHICH_FARM = ("home", "nats", "db", "config", "tenant")


class _FarmKeywords(TypedDict, total=False):
    home: str | os.PathLike[str]
    nats: str
    db: str
    config: str | os.PathLike[str]
    tenant: str
    engine: Literal["torch", "vllm", "upstream"]
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    device: str
    speculation: Literal["auto", "off"]
    draft_model: str
    quantize: str


class _Run(RunKeywords, _FarmKeywords, total=False):
    pass


class _Score(ScoreKeywords, _FarmKeywords, total=False):
    pass


class _Embed(EmbedKeywords, _FarmKeywords, total=False):
    pass


def run(data: object, **keywords: Unpack[_Run]) -> Any:
    """`Farm.run`, on the farm that `jetfarm run` would use."""
    return _call("run", data, keywords)


def score(data: object, **keywords: Unpack[_Score]) -> Any:
    """`Farm.score`, on the farm that `jetfarm score` would use."""
    return _call("score", data, keywords)


def embed(data: object, **keywords: Unpack[_Embed]) -> Any:
    """`Farm.embed`, on the farm that `jetfarm embed` would use."""
    return _call("embed", data, keywords)


def _call(verb: Verb, data: object, keywords: Mapping[str, Any]) -> Any:
    own = dict(keywords)
    home, nats, db, config, tenant = (
        own.pop(name, None) or os.environ.get(f"JETFARM_{name.upper()}") or None for name in _WHICH_FARM
    )
    flags = EngineFlags(**{name: own.pop(name) for name in _FarmKeywords.__annotations__ if name in own})
    place = Place(Path(home) if home else None, nats, db, Path(config) if config else None)
    return _wait(
        run_frame(
            verb,
            data,
            own,
            lambda models, local_only: farm_for(place, tenant or DEFAULT_TENANT, models, flags, local_only=local_only),
        )
    )


def _wait(work: Coroutine[object, None, Any]) -> Any:
    """In a thread, since a notebook's own loop is running. Ctrl-C waits until the run has stopped its farm."""
    started: concurrent.futures.Future[asyncio.Task[Any]] = concurrent.futures.Future()
    ended = threading.Event()

    async def main() -> None:
        started.set_result(task := asyncio.ensure_future(work))
        await asyncio.wait([task])

    def serve() -> None:
        try:
            asyncio.run(main())
        finally:
            ended.set()

    threading.Thread(target=serve, name="jetfarm", daemon=True).start()
    task = started.result()
    try:
        ended.wait()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # its loop has just closed
            task.get_loop().call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()
