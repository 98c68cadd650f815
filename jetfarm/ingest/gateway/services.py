"""What the routes share."""

from dataclasses import dataclass, field

from starlette.requests import Request

from jetfarm.broker.connection import Connection
from jetfarm.broker.jobs import Publisher
from jetfarm.config import Config
from jetfarm.ingest.gateway.batches.store import Store
from jetfarm.ingest.gateway.cache import ResponseCache
from jetfarm.ingest.gateway.callers import Door
from jetfarm.ingest.gateway.lookout import Lookout
from jetfarm.ingest.gateway.quotas import Quotas
from jetfarm.ingest.gateway.reading import JsonReader
from jetfarm.tasks import Tasks


@dataclass
class Services:
    connection: Connection  # a role's, which waits for the broker for ever: a route bounds its own waits
    config: Config  # replaced when the file changes
    tasks: Tasks  # for work that outlives a request; one that raises ends the gateway
    door: Door
    json: JsonReader = field(default_factory=JsonReader)

    def __post_init__(self) -> None:
        self.publisher = Publisher(self.connection)
        self.quotas = Quotas(self.connection, lambda: self.config, lambda: self.lookout.fleet, self.tasks)
        self.lookout = Lookout(self.connection)
        self.cache = ResponseCache(self.connection)
        self.store = Store(self.connection)


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services
