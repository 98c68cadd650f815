"""A tenant's limits, as the routes see them.

The dispatcher reserves a job's cost, so a gateway that dies holds no money. Here a request that the budget could never
pay is only refused sooner. A cache hit reaches no dispatcher, so that alone is reserved here, for a bounded time.
"""

import asyncio
import contextlib
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jetfarm.broker import accounts
from jetfarm.broker.connection import Connection
from jetfarm.broker.shared import Shared
from jetfarm.config import Config, TenantSettings
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway import prospects, rates
from jetfarm.ingest.gateway.rates import Ask, Minute
from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.protocol.about import Served
from jetfarm.protocol.bodies import Body
from jetfarm.protocol.bounds import extent_of
from jetfarm.protocol.budgets import Account, Budget, Hold, Purse, Standing, hold_name
from jetfarm.protocol.fleet import Fleet
from jetfarm.protocol.subjects import Lane
from jetfarm.tasks import Tasks

ACCOUNT_KEPT_S = 0.5  # spend only grows, so an older view refuses nothing that a newer one would let in
HIT_HOLD_S = 60  # longer than a route waits for the broker
CORRECT_AFTER_S = 0.25  # unless a request's write takes the correction along before that
MOST_ESTIMATES = 100_000  # beyond that the oldest stand uncorrected

_NO_RETRY = {"x-should-retry": "false"}


class Claim(NamedTuple):
    key: str  # the job's
    body: Body
    hit_nanos: int | None = None  # its cost, if the cache answers it


class _Tenant:
    def __init__(self, connection: Connection, name: str, tasks: Tasks) -> None:
        self.account = accounts.account_of(connection, name, tasks)
        self.minute = Shared(connection, connection.names.minute(name), Minute, tasks)
        self.seen, self.seen_until_s = Account(), 0.0
        self.corrections: list[tuple[int, int]] = []  # the second and the tokens
        self.correcting = False


class Quotas:
    def __init__(
        self, connection: Connection, config: Callable[[], Config], fleet: Callable[[], Fleet], tasks: Tasks
    ) -> None:
        self._connection = connection
        self._config = config
        self._fleet = fleet
        self._tasks = tasks
        self._name = secrets.token_hex(6)
        self._tenants: dict[str, _Tenant] = {}  # only those that have had a limit
        self._estimates: OrderedDict[str, tuple[int, int]] = OrderedDict()  # by key: the second and the tokens

    async def admit(self, lane: Lane, claims: Sequence[Claim]) -> Mapping[str, str]:
        """One request, for all of its jobs or none. Returns headers for the response, or raises Refusal."""
        settings = self._config().tenants.get(lane.tenant)
        if settings is None:
            return {}
        if budget := settings.spending_limit:
            await self._check_budget(lane, claims, budget)
        headers: Mapping[str, str] = {}
        if settings.requests_per_minute or settings.tokens_per_minute:
            headers = await self._take_rates(self._tenant(lane.tenant), claims, settings)
        if budget and (hits := {claim.key: claim.hit_nanos for claim in claims if claim.hit_nanos}):
            try:
                await self._hold_hits(lane.tenant, hits, budget)
            except Refusal as refusal:
                self.release(lane, [claim.key for claim in claims])
                refusal.headers |= headers
                raise
        return headers

    def release(self, lane: Lane, keys: Sequence[str]) -> None:
        """These jobs were admitted, and may never have been published."""
        for key in keys:
            self.used(lane, key, 0)

    def used(self, lane: Lane, key: str, tokens: int) -> None:
        """Count what the job really took in place of its estimate."""
        if (estimate := self._estimates.pop(key, None)) and tokens != estimate[1]:
            tenant = self._tenant(lane.tenant)
            tenant.corrections.append((estimate[0], tokens - estimate[1]))
            if not tenant.correcting:
                tenant.correcting = True
                self._tasks.spawn(self._correct(tenant))

    async def standing(self, tenant: str) -> Standing | None:
        """None for a tenant with no budget."""
        if (budget := self._budget(tenant)) is None:
            return None
        return await self._tenant(tenant).account.change(lambda account: account.standing(budget, time.time()))

    def renewal(self, tenant: str) -> dict[str, str]:
        """The header that says when a spent budget starts afresh, if it does."""
        budget, now_s = self._budget(tenant), time.time()
        end_s = budget and Account().standing(budget, now_s).period_end_s
        return {"retry-after": str(end_s - int(now_s))} if end_s else {}

    def _budget(self, tenant: str) -> Budget | None:
        settings = self._config().tenants.get(tenant)
        return settings.spending_limit if settings else None

    def _tenant(self, name: str) -> _Tenant:
        if name not in self._tenants:
            self._tenants[name] = _Tenant(self._connection, name, self._tasks)
        return self._tenants[name]

    async def _check_budget(self, lane: Lane, claims: Sequence[Claim], budget: Budget) -> None:
        tenant = self._tenant(lane.tenant)
        extents = [extent_of(claim.body) for claim in claims if claim.hit_nanos is None]
        open_ended = any(extent.answer_tokens is None for extent in extents)
        models = self._models(lane, with_contexts=open_ended)
        most_nanos = sum(extent.most_nanos(models) or 0 for extent in extents)
        most_nanos += sum(claim.hit_nanos or 0 for claim in claims)
        if most_nanos and time.monotonic() > tenant.seen_until_s:
            tenant.seen = await tenant.account.change(_sums)
            tenant.seen_until_s = time.monotonic() + ACCOUNT_KEPT_S
        if most_nanos > (standing := tenant.seen.standing(budget, time.time())).left_nanos:
            raise self._spent(lane.tenant, standing, most_nanos, open_ended=open_ended)

    def _models(self, lane: Lane, *, with_contexts: bool) -> list[Served]:
        config = self._config()
        leases = prospects.serving(self._fleet(), lane.model) if with_contexts else []
        models = []
        for model in config.targets(lane.model):
            context_tokens = max((lease.context_tokens for lease in leases if lease.model == model), default=0)
            models.append(Served(model, config.price(lane.model, model, lane.priority), [], context_tokens))
        return models

    def _spent(self, tenant: str, standing: Standing, most_nanos: int, *, open_ended: bool = False) -> Refusal:
        error = standing.refusal(most_nanos, open_ended=open_ended)
        # OpenAI's clients would try again within seconds, whatever a Retry-After of hours says.
        headers = _NO_RETRY | (self.renewal(tenant) if most_nanos <= standing.budget_nanos else {})
        return Refusal(429, error.code, error.message, headers=headers)

    async def _hold_hits(self, tenant: str, hits: Mapping[str, int], budget: Budget) -> None:
        holds = {hold_name(key): Hold(nanos, 0, int(time.time()) + HIT_HOLD_S) for key, nanos in hits.items()}

        def reserve(account: Account) -> Standing | None:
            purse = Purse(account, budget, time.time())
            return None if account.open and purse.reserve(holds) else purse.standing

        if standing := await self._tenant(tenant).account.change(reserve):
            if sum(hits.values()) > standing.left_nanos:
                raise self._spent(tenant, standing, sum(hits.values()))
            message = "What is left of the tenant's budget is reserved for its unfinished jobs."
            raise Refusal(429, "budget_reserved", message, retry_after_s=1)

    async def _take_rates(self, tenant: _Tenant, claims: Sequence[Claim], settings: TenantSettings) -> dict[str, str]:
        asks = [Ask("requests", settings.requests_per_minute, 1)] if settings.requests_per_minute else []
        tokens: list[int] = []
        if limit := settings.tokens_per_minute:
            estimates = [rates.estimate(claim.body) for claim in claims]
            if (asked := sum(each[0] for each in estimates)) > limit:
                message = (
                    f"The request asks for about {asked:,} tokens, and the tenant's limit is {limit:,} tokens a minute."
                    " Shorten it, or lower `max_tokens`."
                )
                headers = _NO_RETRY | {"x-ratelimit-limit-tokens": str(limit)}
                raise Refusal(429, "rate_limit_exceeded", message, headers=headers)
            tokens = [own + min(assumed, (limit - asked) // len(claims)) for own, assumed in estimates]
            asks.append(Ask("tokens", limit, sum(tokens)))
        corrections, tenant.corrections = tenant.corrections, []

        def take(minute: Minute) -> tuple[int, list[rates.Gauge]]:
            now_s = time.time()
            for correction in corrections:
                minute.correct(*correction, now_s, self._name)
            return int(now_s), minute.take(asks, now_s, self._name)

        second, gauges = await tenant.minute.change(take)
        headers = {name: value for gauge in gauges for name, value in gauge.headers().items()}
        ask, gauge = max(zip(asks, gauges, strict=True), key=lambda pair: pair[1].wait_s)
        if gauge.wait_s:
            message = (
                f"The tenant's limit is {ask.limit:,} {ask.what} a minute. It has used {gauge.used:,}, and this needs "
                f"{ask.amount:,} more. Try again in {gauge.wait_s:.1f} s."
            )
            raise Refusal(429, "rate_limit_exceeded", message, retry_after_s=gauge.wait_s, headers=headers)
        for claim, estimate in zip(claims, tokens, strict=False):
            self._estimates[claim.key] = (second, estimate)
        while len(self._estimates) > MOST_ESTIMATES:
            self._estimates.popitem(last=False)
        return headers

    async def _correct(self, tenant: _Tenant) -> None:
        await asyncio.sleep(CORRECT_AFTER_S)
        corrections, tenant.corrections, tenant.correcting = tenant.corrections, [], False

        def correct(minute: Minute) -> None:
            for correction in corrections:
                minute.correct(*correction, time.time(), self._name)

        if corrections:
            with contextlib.suppress(JetfarmError):  # the estimates stand, for a minute
                await tenant.minute.change(correct)


def _sums(account: Account) -> Account:
    return Account(total_nanos=account.total_nanos, day_nanos=dict(account.day_nanos))
