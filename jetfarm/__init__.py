"""A batch inference farm on NATS JetStream. The names here are the SDK; docs/sdk.md describes them."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jetfarm.errors import BadInput, BrokerUnavailable, InvalidJob, JetfarmError, QueueFull, ResultsLost, RunStopped
    from jetfarm.ingest.blocking import BlockingFarm, BlockingJob, connect_blocking
    from jetfarm.ingest.bulk.tally import Tally
    from jetfarm.ingest.client import Farm, connect
    from jetfarm.ingest.job import Job, JobFailed
    from jetfarm.local import embed, run, score
    from jetfarm.protocol.results import Chunk, Result

__all__ = [
    "BadInput",
    "BlockingFarm",
    "BlockingJob",
    "BrokerUnavailable",
    "Chunk",
    "Farm",
    "InvalidJob",
    "JetfarmError",
    "Job",
    "JobFailed",
    "QueueFull",
    "Result",
    "ResultsLost",
    "RunStopped",
    "Tally",
    "connect",
    "connect_blocking",
    "embed",
    "run",
    "score",
]

_MODULES = (
    "errors",
    "protocol.results",
    "ingest.job",
    "ingest.client",
    "ingest.blocking",
    "ingest.bulk.tally",
    "local",
)


def __getattr__(name: str) -> object:
    """Imported on first use, so that the command line can handle Ctrl-C from its first moments."""
    for module in _MODULES if name in __all__ else ():
        if value := getattr(importlib.import_module(f"jetfarm.{module}"), name, None):
            globals()[name] = value
            return value
    raise AttributeError(f"module 'jetfarm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
