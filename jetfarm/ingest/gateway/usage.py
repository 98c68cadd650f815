"""The route by which a tenant adds up its own bills, and sees what is left of its budget."""

import asyncio
import logging
from datetime import UTC, date, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from starlette.requests import Request
from starlette.responses import Response

from jetfarm.db import bills
from jetfarm.db.database import Database
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway.refusals import Refusal, json_response
from jetfarm.ingest.gateway.services import services_of
from jetfarm.ingest.gateway.waiting import with_the_broker
from jetfarm.protocol.budgets import Standing
from jetfarm.protocol.money import money_text

log = logging.getLogger(__name__)

DEFAULT_DAYS = 30
MOST_ROWS = 10_000
AT_ONCE = 2  # so that reports leave threads and connections for reading the keys
TURN_WAIT_S = 10.0

_PARAMETERS = ("by", "from", "to", "run")
_SUMS = ("jobs", "prompt_tokens", "cached_tokens", "completion_tokens", "cost_nanos")


def router(db: Database) -> APIRouter:
    routes, turns = APIRouter(prefix="/v1"), asyncio.Semaphore(AT_ONCE)

    @routes.get("/usage")
    async def retrieve_usage(
        request: Request,
        by: Literal["day", "model", "run", "priority"] = "day",
        first: Annotated[date | None, Query(alias="from", description="The first day, in UTC.")] = None,
        last: Annotated[date | None, Query(alias="to", description="The last day, in UTC.")] = None,
        run: str | None = None,
    ) -> Response:
        services = services_of(request)
        tenant = (await services.door.identify(request)).tenant
        if unknown := [name[:200] for name in request.query_params if name not in _PARAMETERS]:
            message = f"Unsupported parameter: `{unknown[0]}`. There are: {', '.join(_PARAMETERS)}."
            raise Refusal(400, "unsupported_parameter", message, param=unknown[0])
        last = last or datetime.now(UTC).date()
        first = first or date.fromordinal(max(last.toordinal() - DEFAULT_DAYS + 1, 1))
        if first > last:
            raise Refusal(400, "invalid_value", f"`from`, {first}, is after `to`, {last}.", param="from")
        try:
            async with asyncio.timeout(TURN_WAIT_S):
                await turns.acquire()
        except TimeoutError:
            raise _unavailable() from None
        try:
            rows = await asyncio.to_thread(
                bills.usage, db, by, tenant=tenant, run=run, first=first, last=last, limit=MOST_ROWS + 1
            )
        except JetfarmError as error:
            log.warning("A usage report failed. %s", error)  # it names the database, so the tenant does not get it
            raise _unavailable() from None
        finally:
            turns.release()
        if len(rows) > MOST_ROWS:
            raise Refusal(400, "too_many_rows", f"That is over {MOST_ROWS:,} rows. Ask for fewer days.", param="from")
        async with with_the_broker():
            standing = await services.quotas.standing(tenant)
        report = {
            "object": "usage",
            "tenant": tenant,
            "from": first,
            "to": last,
            "data": [{by: row.group, **_summed([row])} for row in rows],
            "total": _summed(rows),
            "budget": _budget(standing) if standing else None,
        }
        return json_response(report, headers={"cache-control": "no-store"})

    return routes


def _summed(rows: list[bills.UsageRow]) -> dict[str, object]:
    sums = {name: sum(getattr(row, name) for row in rows) for name in _SUMS}
    cost = money_text(sums.pop("cost_nanos"))
    return {**sums, "cost": cost}


def _budget(standing: Standing) -> dict[str, object]:
    return {
        "limit": money_text(standing.budget_nanos),
        "spent": money_text(standing.spent_nanos),
        "reserved": money_text(standing.reserved_nanos),
        "left": money_text(standing.left_nanos),
        "period": standing.period,
        "renews_at": standing.period_end_s,
    }


def _unavailable() -> Refusal:
    return Refusal(503, "usage_unavailable", "The gateway cannot read the bills just now.", retry_after_s=5)
