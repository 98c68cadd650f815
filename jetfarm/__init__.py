"""A batch inference farm on NATS JetStream. The names here are the SDK; docs/sdk.md describes them."""

from jetfarm.errors import BrokerUnavailable, InvalidJob, JetfarmError, QueueFull, ResultsLost
from jetfarm.ingest.blocking import BlockingFarm, BlockingJob, connect_blocking
from jetfarm.ingest.client import Farm, connect
from jetfarm.ingest.job import Job, JobFailed
from jetfarm.protocol.results import Chunk, Result

__all__ = [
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
    "connect",
    "connect_blocking",
]
