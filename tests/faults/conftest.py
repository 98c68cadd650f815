import pytest

from tests.deployment import Deployment


@pytest.fixture
async def farm(nats_server, postgres, tmp_path):
    """Real processes on a real nats-server and Postgres. At the end the audit must find no difference."""
    async with Deployment(tmp_path, nats_server.url, postgres.new_database()) as deployment:
        yield deployment
        if deployment.roles:
            await deployment.command("audit")
