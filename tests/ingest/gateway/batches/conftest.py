import pytest

from jetfarm.ingest.gateway.batches.runner import Runner


@pytest.fixture
def runners(gateways):
    """Call it for each gateway that is to run batches, and not only take them."""

    async def start():
        gateway = await gateways()
        gateway.runner = gateway.services.tasks.spawn(Runner(gateway.services).keep_running())
        return gateway

    return start
