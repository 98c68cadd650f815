"""One request's jobs on the farm. A *durable* call has a receipt in NATS, so any gateway can find it again."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping, Sequence

import msgspec

from jetfarm.broker import jetstream, results
from jetfarm.errors import JetfarmError
from jetfarm.ingest import openai
from jetfarm.ingest.gateway import cache, refusals
from jetfarm.ingest.gateway.callers import TIER_OF_PRIORITY, Caller
from jetfarm.ingest.gateway.quotas import Claim
from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.ingest.gateway.services import Services
from jetfarm.ingest.job import Job, JobFailed
from jetfarm.ingest.openai_requests import Asked
from jetfarm.ingest.posting import post
from jetfarm.protocol import budgets, jobs, limits
from jetfarm.protocol.money import Usage
from jetfarm.protocol.results import Error, Result
from jetfarm.protocol.subjects import Lane, job_key, short_hash
from jetfarm.protocol.traces import Trace

RUN = "api"
IDEMPOTENCY_KEY_CHARS = 255
QUEUE_FULL_S = 5.0
CANCELLING_S = 600.0  # how long a hang-up waits for a broker that is away
MOST_DURABLE_CHOICES = 128  # in a stream, since each event's id tells how far every choice has come

CANCELLED = Error("cancelled", "The job was cancelled.")


class Receipt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored, so a field may be added, but never changed."""

    v: int
    digest: str  # of the request
    kind: str
    model: str
    priority: str
    created_s: int
    parts: int = 1
    choices: int = 1  # of each part
    include_usage: bool = False
    base64: bool = False
    top_n: int = 0


class Call:
    def __init__(self, services: Services, tenant: str, name: str, receipt: Receipt, *, durable: bool) -> None:
        self.id = openai.ID_PREFIXES[receipt.kind] + name
        self.receipt = receipt
        self.durable = durable
        self.headers = {"x-request-id": self.id}
        self.lane = Lane(receipt.priority, receipt.model, tenant)
        ids = [f"{self.id}-{part}" for part in range(receipt.parts)]
        self.keys = [job_key(tenant, RUN, each) for each in ids]
        self.jobs = [Job(services.connection, tenant, RUN, *each, None) for each in zip(ids, self.keys, strict=True)]
        self.caches = False
        self._services = services
        self._unfinished = set(self.jobs)
        self._counted = 0

    @property
    def tier(self) -> str:
        return TIER_OF_PRIORITY[self.receipt.priority]

    def take_room(self) -> None:
        if self.receipt.priority == "interactive":
            self._counted = self.receipt.parts * self.receipt.choices
            self._services.lookout.count(self.receipt.model, self._counted)

    def close(self) -> None:
        """Its client has what it came for, or has gone. Nobody could fetch the rest of a call that is not durable."""
        counted, self._counted = self._counted, 0
        self._services.lookout.count(self.receipt.model, -counted)
        if self._unfinished and not self.durable:
            unfinished, self._unfinished = self._unfinished, set()
            self._services.tasks.spawn(_cancel(list(unfinished)))

    async def cancel(self) -> None:
        await asyncio.gather(*(job.cancel() for job in self.jobs))

    async def result_of(self, job: Job) -> Result:
        """Raises Refusal."""
        try:
            result = await job.result()
        except JobFailed as failed:
            result = failed.result
        self._unfinished.discard(job)
        self._services.quotas.used(self.lane, self.keys[self.jobs.index(job)], result.usage.total_tokens)
        if self.caches:
            await self._services.cache.keep(result)
        if refusal := self.refusal_of(result):
            raise refusal
        return result

    def refusal_of(self, result: Result) -> Refusal | None:
        if not (error := CANCELLED if result.status == "cancelled" else result.error):
            return None
        if self.durable:  # the same key would only get the same result
            error = Error(error.code, error.message)
        refusal = refusals.of_job(error, self.receipt.kind)
        refusal.headers |= self.headers
        if error.code == budgets.EXCEEDED and not self.durable:
            refusal.headers |= self._services.quotas.renewal(self.lane.tenant)
        return refusal

    async def results(self) -> list[Result]:
        """Raises Refusal as soon as a part fails."""
        if len(self.jobs) == 1:
            return [await self.result_of(self.jobs[0])]
        waits = [asyncio.ensure_future(self.result_of(job)) for job in self.jobs]
        try:
            return await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()

    def body(self, ended: Sequence[Result], documents: Sequence[str] = ()) -> openai.Json:
        return body_of(self.id, self.receipt, ended, documents)


def body_of(id: str, receipt: Receipt, ended: Sequence[Result], documents: Sequence[str] = ()) -> openai.Json:
    """`documents` are those that a rerank is to return, which only its request holds."""
    usage = total_usage(ended)
    if receipt.kind == "rerank":
        return openai.rerank_body(id, receipt.model, ended[0].scores or [], usage, receipt.top_n, documents)
    if receipt.kind == "embed":
        vectors = ended[0].embeddings or []
        return openai.embeddings_body(receipt.model, vectors, usage, as_base64=receipt.base64)
    choices = [
        msgspec.structs.replace(choice, index=part * receipt.choices + choice.index, echo=result.choices[0].echo)
        for part, result in enumerate(ended)
        for choice in result.choices
    ]
    body = openai.response_body(receipt.kind, id, receipt.model, receipt.created_s, choices, usage)
    return body | {"service_tier": TIER_OF_PRIORITY[receipt.priority]}


def total_usage(ended: Sequence[Result]) -> Usage:
    return Usage(*map(sum, zip(*(msgspec.structs.astuple(result.usage) for result in ended), strict=True)))


async def _cancel(unfinished: Sequence[Job]) -> None:
    with contextlib.suppress(TimeoutError, JetfarmError):
        async with asyncio.timeout(CANCELLING_S):
            await asyncio.gather(*(job.cancel() for job in unfinished))


def key_of(headers: Mapping[str, str]) -> str | None:
    """A request's Idempotency-Key. Raises Refusal."""
    key = headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= IDEMPOTENCY_KEY_CHARS:
        raise Refusal(400, "invalid_value", f"Idempotency-Key must have 1 to {IDEMPOTENCY_KEY_CHARS} characters.")
    return key


def name_of(tenant: str, idempotency_key: str) -> str:
    return short_hash(tenant, idempotency_key)


async def find(services: Services, tenant: str, name: str) -> Call | None:
    names = services.connection.names
    data = await jetstream.last_data(services.connection, names.receipts_stream, names.receipt(tenant, name))
    return Call(services, tenant, name, msgspec.msgpack.decode(data, type=Receipt), durable=True) if data else None


async def start(
    services: Services,
    caller: Caller,
    asked: Asked,
    idempotency_key: str | None,
    cache_control: str,
    trace: Trace | None = None,
) -> Call:
    """Returns once every job is accepted. After a failure, only jobs with an Idempotency-Key are left running."""
    caller.check(asked.model, asked.priority)
    durable = asked.background or idempotency_key is not None
    if durable and asked.stream and len(asked.parts) * asked.choices > MOST_DURABLE_CHOICES:
        message = f"A stream that can be picked up again has at most {MOST_DURABLE_CHOICES} choices, over all prompts."
        raise Refusal(400, "invalid_value", message, param="prompt")
    name = secrets.token_hex(16) if idempotency_key is None else name_of(caller.tenant, idempotency_key)
    digests = [jobs.digest(asked.model, asked.kind, part.encoded) for part in asked.parts]
    shown = tuple(asked.listing) if asked.kind == "rerank" else (asked.include_usage, asked.base64)
    digest = short_hash(*digests, str(shown)) if durable else ""
    if idempotency_key is not None and (earlier := await find(services, caller.tenant, name)):
        return await _again(services, earlier, asked, digest, trace)
    priority, overload = await services.lookout.priority_for(asked, caller, services.config)
    receipt = Receipt(
        v=limits.VERSION,
        digest=digest,
        kind=asked.kind,
        model=asked.model,
        priority=priority,
        created_s=int(time.time()),
        parts=len(asked.parts),
        choices=asked.choices,
        include_usage=asked.include_usage,
        base64=asked.base64,
        top_n=asked.listing.top_n,
    )
    call = Call(services, caller.tenant, name, receipt, durable=durable)
    call.take_room()
    admitted = published = False
    try:
        hits = await _cached(services, call, asked, digests, cache_control)
        if overload and len(hits) < len(asked.parts):
            raise overload
        costs = {part: hit.cost_nanos for part, hit in hits.items()}
        claims = [Claim(key, asked.parts[part].body, costs.get(part)) for part, key in enumerate(call.keys)]
        call.headers |= await services.quotas.admit(call.lane, claims)
        admitted = True
        if durable and not await _store_receipt(services, call, name):
            admitted = False  # its twin holds the same keys
            call.close()
            return await _again(services, await find(services, caller.tenant, name) or call, asked, digest, trace)
        published = True
        await _publish(services, call, asked, hits, trace)
    except BaseException:
        # Closing cancels a call that is not durable. Without a key, its client could never ask for it again.
        call.durable = not published or idempotency_key is not None
        call.close()
        if admitted:
            services.quotas.release(call.lane, call.keys)
        raise
    return call


async def _again(services: Services, call: Call, asked: Asked, digest: str, trace: Trace | None) -> Call:
    if call.receipt.digest != digest:
        raise refusals.key_conflict()
    call.headers["idempotent-replayed"] = "true"
    # Its first gateway may have died between the receipt and the jobs. A repeat of a job is dropped.
    await _publish(services, call, asked, {}, trace, await asyncio.gather(*(job.peek() for job in call.jobs)))
    return call


async def _store_receipt(services: Services, call: Call, name: str) -> bool:
    """Whether it is the first of that name."""
    subject, data = services.connection.names.receipt(call.lane.tenant, name), msgspec.msgpack.encode(call.receipt)
    return await jetstream.append_after(services.connection, subject, data, 0) is not None


async def _cached(
    services: Services, call: Call, asked: Asked, digests: Sequence[str], cache_control: str
) -> dict[int, Result]:
    tenant = services.config.tenants.get(call.lane.tenant)
    if not (tenant and tenant.cache_s and cache.is_deterministic(asked.parts[0].body)):
        return {}
    call.caches = "no-store" not in cache_control
    found: Sequence[Result | None] = [None]
    if call.caches and "no-cache" not in cache_control:
        found = await asyncio.gather(*(services.cache.find(call.lane, each, tenant.cache_s) for each in digests))
    call.headers["x-jetfarm-cache"] = "hit" if all(found) else "partial" if any(found) else "miss"
    return {part: hit for part, hit in enumerate(found) if hit}


async def _publish(
    services: Services,
    call: Call,
    asked: Asked,
    hits: Mapping[int, Result],
    trace: Trace | None,
    ended: Sequence[object] = (),
) -> None:
    async def publish(part: int) -> None:
        job, key, encoded = call.jobs[part], call.keys[part], asked.parts[part].encoded
        if hit := hits.get(part):
            now_ns = time.time_ns()
            own = {"id": job.id, "run": RUN, "priority": call.lane.priority, "queued_ns": now_ns, "finished_ns": now_ns}
            own["trace_id"] = trace.trace_id if trace else ""
            await results.store(services.connection, key, msgspec.structs.replace(hit, **own))
            return
        envelope = jobs.Job(
            v=limits.VERSION, id=job.id, kind=asked.kind, run=RUN, stream=asked.stream, session=asked.session
        )
        await post(services.connection, services.publisher, call.lane, key, envelope, encoded, QUEUE_FULL_S, trace)

    parts = [part for part in range(len(call.jobs)) if not (ended and ended[part])]
    if len(parts) == 1:
        return await publish(parts[0])
    # Each is waited for, or one could be published after the cancellation that a failure leads to.
    failures = [each for each in await asyncio.gather(*map(publish, parts), return_exceptions=True) if each]
    if failures:
        raise failures[0]
    return None
