"""Giving the rig's tenants budgets, and looking at their accounts."""

import msgspec

from jetfarm.broker import jetstream
from jetfarm.protocol.budgets import Account
from jetfarm.protocol.money import money_text
from tests.rig import MODEL
from tests.servers import until

# By the rig's prices. The prompt's bound is its 4 tokens, of which the scripted engine counts 2, and 1 as cached.
ASK = {"model": MODEL, "prompt": [1, 2, 3, 4], "max_tokens": 10}
MOST = 4 * 2000 + 10 * 6000
COST = 2000 + 500 + 10 * 6000


def budget(nanos, **more):
    return {"default": {"budget": money_text(nanos), **more}}


async def account(rig, tenant="default"):
    stored = await jetstream.last_message(rig.operator, rig.names.limits_stream, rig.names.account(tenant))
    return msgspec.msgpack.decode(stored.data, type=Account) if stored else Account()


async def holding(rig, jobs):
    async def holds():
        return len((await account(rig)).holds) == jobs

    await until(holds)


async def balanced(rig):
    """Wait until nothing is reserved and the account says what the bills say, and return that."""
    billed = sum(bill.cost_nanos for bill in await rig.settled() if bill.tenant == "default")

    async def agrees():
        found = await account(rig)
        return found.open and not found.holds and found.total_nanos == billed

    await until(agrees)
    return billed
