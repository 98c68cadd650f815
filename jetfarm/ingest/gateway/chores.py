"""What a gateway does in the background, for as long as it runs."""

from collections.abc import Coroutine

from jetfarm.ingest.gateway.batches.runner import Runner, keep_sweeping
from jetfarm.ingest.gateway.services import Services


def chores(services: Services) -> list[Coroutine[object, None, None]]:
    """The caller spawns each. One that raises ends the gateway."""
    return [
        services.lookout.keep_looking(),
        Runner(services).keep_running(),
        keep_sweeping(services),
    ]
