"""The SDK: publish jobs, follow them, and subscribe to results."""

import asyncio
import contextlib
import functools
import itertools
import os
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Self, Unpack

from jetfarm.broker import cancels, results, signals
from jetfarm.broker.connection import Connection, NoResponders
from jetfarm.broker.jobs import Publisher
from jetfarm.config import NatsSettings
from jetfarm.errors import BadInput, BrokerUnavailable, InvalidJob
from jetfarm.ingest.job import Job
from jetfarm.ingest.posting import post
from jetfarm.protocol import jobs, limits, traces
from jetfarm.protocol.fleet import Fleet
from jetfarm.protocol.results import Result
from jetfarm.protocol.subjects import (
    DEFAULT_PREFIX,
    DEFAULT_TENANT,
    Lane,
    Subjects,
    check_name,
    id_hash,
    job_key,
    run_hash,
)
from jetfarm.protocol.traces import Trace
from jetfarm.tasks import Tasks
from jetfarm.telemetry import spans

if TYPE_CHECKING:
    from jetfarm.ingest.bulk.frames import EmbedKeywords, RunKeywords, ScoreKeywords, Verb

DEFAULT_URL = "nats://127.0.0.1:4222"

_known_lane = functools.lru_cache(maxsize=256)(Lane)  # spares checking the same names for each job


def connect(
    url: str | None = None,
    *,
    tenant: str = DEFAULT_TENANT,
    prefix: str = DEFAULT_PREFIX,
    user: str | None = None,
    password: str | None = None,
    token: str | None = None,
    credentials: str | None = None,
    nkey_seed: str | None = None,
    tls_ca: str | None = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
    outage_timeout: float | None = 300.0,
    full_timeout: float | None = None,
) -> "Farm":
    """A farm, to be opened with `async with` or `await`.

    `url` defaults to JETFARM_NATS, then to loopback; separate a cluster's with commas. A call raises
    BrokerUnavailable once NATS has been away for `outage_timeout` seconds, and a submit raises QueueFull once it
    has waited `full_timeout` for room. None waits for ever.
    """
    login = NatsSettings(user, password, token, credentials, nkey_seed, tls_ca, tls_cert, tls_key)
    url = url or os.environ.get("JETFARM_NATS") or DEFAULT_URL
    return Farm(url, tenant, Subjects(prefix), login, outage_timeout, full_timeout)


class Farm:
    """One tenant's connection to a farm. `connect` makes it."""

    def __init__(
        self,
        url: str,
        tenant: str,
        names: Subjects,
        login: NatsSettings,
        outage_timeout: float | None,
        full_timeout: float | None,
    ) -> None:
        self.tenant = check_name("tenant", tenant, limits.TENANT_BYTES)
        self._url = url
        self._names = names
        self._login = login
        self._outage_s = outage_timeout
        self._full_s = full_timeout
        self._opened: tuple[Connection, Publisher] | None = None
        self._inherited_trace = traces.read(os.environ.get("TRACEPARENT"), os.environ.get("TRACESTATE"))

    async def __aenter__(self) -> Self:
        if self._opened is None:
            connection = Connection(self._url, self._names, self.tenant, self._outage_s)
            await connection.open(self._login)
            self._opened = (connection, Publisher(connection))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[object, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        """Accepted jobs go on, and their results can be fetched later."""
        opened, self._opened = self._opened, None
        if opened:
            await opened[0].close()

    @property
    def _connection(self) -> Connection:
        return self._open()[0]

    def _open(self) -> tuple[Connection, Publisher]:
        if self._opened is None:
            raise BrokerUnavailable("The farm is not open. Use `async with jetfarm.connect(...) as farm`.")
        return self._opened

    def _trace(self) -> Trace | None:
        return spans.current() or self._inherited_trace

    async def submit(
        self,
        *,
        model: str,
        messages: Sequence[Mapping[str, object]] | None = None,
        prompt: str | Sequence[int] | None = None,
        choices: Sequence[str] | None = None,
        input: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]] | None = None,
        query: str | None = None,
        documents: Sequence[str] | None = None,
        id: str | None = None,
        run: str = "",
        priority: str = "standard",
        stream: bool = False,
        deadline: datetime | timedelta | None = None,
        session: str = "",
        local_only: bool = False,
        traceparent: str | None = None,
        tracestate: str | None = None,
        **parameters: object,
    ) -> Job:
        """Publish a chat (`messages`), a completion (`prompt`), a score (with `choices`), an embed job (`input`) or
        a rerank job (`query` and `documents`).

        Returns once the job is accepted, and so certain to get a result. Submitting the same `run` and `id` again
        is safe: it gives the same result and no second bill. Raises InvalidJob for a job that could never run.
        Without a `traceparent`, the job joins the current OpenTelemetry span's trace, or else that of TRACEPARENT.
        """
        reranks = query is not None or documents is not None
        if (messages is not None) + (prompt is not None) + (input is not None) + reranks != 1:
            raise InvalidJob(
                "A job needs either `messages` or `prompt`, or `input` to embed, or `query` and `documents` to rerank."
            )
        kind = "score" if choices is not None else "completion" if messages is None else "chat"
        kind = "rerank" if reranks else kind if input is None else "embed"
        fields = {"messages": messages, "prompt": prompt, "choices": choices, "input": input, **parameters}
        if reranks:
            fields |= {"query": query, "documents": documents}
        # Arrays and their scalars, as a data frame yields them.
        fields = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}
        connection, publisher = self._open()
        lane = (_known_lane if type(priority) is type(model) is str else Lane)(priority, model, self.tenant)
        run, id = jobs.identify({"run": run, "id": secrets.token_hex(16) if id is None else id})
        deadline_s = _unix_seconds(deadline)
        _, body = jobs.checked_body(model, kind, fields)
        envelope = jobs.Job(
            v=limits.VERSION,
            id=id,
            kind=kind,
            run=run,
            deadline=deadline_s,
            stream=bool(stream),
            session=check_name("session", session, limits.NAME_BYTES, may_be_empty=True) if session != "" else "",
            local_only=bool(local_only),
            requires=["local_only"] if local_only else [],  # a farm that did not know the field must not ignore it
        )
        key = job_key(self.tenant, run, id)
        trace = self._trace() if traceparent is None else traces.read(traceparent, tracestate)
        await post(connection, publisher, lane, key, envelope, body, self._full_s, trace)
        return Job(connection, self.tenant, run, id, key, jobs.digest(model, kind, body))

    async def submit_many(
        self,
        jobs: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]],
        *,
        in_flight: int = 256,
        **shared: Any,
    ) -> list[Job]:
        """Publish many jobs, each given as `submit`'s arguments over the `shared` ones. Returns them in order.

        `jobs` is read only as fast as the farm accepts them, at most `in_flight` ahead. If one is invalid, all
        before it are accepted before InvalidJob is raised, and a few after it may be.
        """
        return await self._submit_from(0, jobs, in_flight, shared)

    async def _submit_from(
        self,
        first: int,
        jobs: Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]],
        in_flight: int,
        shared: Mapping[str, Any],
    ) -> list[Job]:
        if in_flight < 1:
            raise BadInput(f"`in_flight` is {in_flight}, and must be at least 1.")
        room = asyncio.Semaphore(in_flight)
        accepted: dict[int, Job] = {}
        refused: dict[int, InvalidJob] = {}

        async def submit_each(numbered: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
            for position, arguments in numbered:
                try:
                    if not isinstance(arguments, Mapping) or not ("model" in arguments or "model" in shared):
                        raise InvalidJob("A job is a dict of `submit`'s arguments, and needs a `model`.")
                    accepted[position] = await self.submit(**{**shared, **arguments})
                except InvalidJob as error:
                    refused[position] = error
                if refused:
                    break
            room.release()

        async with Tasks() as tasks:
            if isinstance(jobs, AsyncIterable):
                positions = itertools.count()
                async for arguments in jobs:
                    await room.acquire()
                    if refused:
                        break
                    tasks.spawn(submit_each([(next(positions), arguments)]))
            else:  # each task goes on to the next job that none has taken, which costs less than a task for each
                numbered = enumerate(jobs)
                for taken in itertools.islice(numbered, in_flight):
                    tasks.spawn(submit_each(itertools.chain([taken], numbered)))
            await tasks.join()
        if refused:
            position = min(refused)
            raise InvalidJob(f"jobs[{first + position}]: {refused[position]}", refused[position].code)
        return [accepted[position] for position in range(len(accepted))]

    async def run(self, data: object, **keywords: "Unpack[RunKeywords]") -> Any:
        """Generate an answer for each row, and return the data with the new columns.

        `data` is a list of dicts, a pandas or Polars frame, an Arrow table or a Hugging Face Dataset. The keywords are
        the flags of `jetfarm run`: docs/sdk.md lists them. A row that fails has its `error`, and raises nothing.
        """
        return await self._over("run", data, keywords)

    async def score(self, data: object, **keywords: "Unpack[ScoreKeywords]") -> Any:
        """As `run`, but score each row's choices."""
        return await self._over("score", data, keywords)

    async def embed(self, data: object, **keywords: "Unpack[EmbedKeywords]") -> Any:
        """As `run`, but embed each row's text."""
        return await self._over("embed", data, keywords)

    async def _over(self, verb: "Verb", data: object, keywords: Mapping[str, object]) -> Any:
        from jetfarm.ingest.bulk.frames import run_frame

        self._open()
        return await run_frame(verb, data, keywords, lambda *_: contextlib.nullcontext(self))

    def job(self, id: str, *, run: str = "") -> Job:
        """A handle on a job that was submitted earlier, or elsewhere."""
        run, id = jobs.identify({"run": run, "id": id})
        return Job(self._connection, self.tenant, run, id, job_key(self.tenant, run, id), None)

    def results(
        self, run: str | None = None, *, name: str | None = None, follow: bool = True, skip_lost: bool = False
    ) -> AsyncGenerator[Result, None]:
        """A run's results, or all of the tenant's, in the order that they ended. Failures are included.

        With a `name` the subscription is durable and at least once: it resumes after the last result whose turn of
        the loop finished. `follow=False` stops at the newest. Raises ResultsLost if retention overtook it.
        """
        if run is not None:
            check_name("run", run, limits.NAME_BYTES, may_be_empty=True)
        if name is not None:
            check_name("subscription's name", name, limits.NAME_BYTES)
        return results.subscribe(self._connection, self.tenant, run, name, follow=follow, skip_lost=skip_lost)

    async def cancel(self, id: str | None = None, *, run: str | None = None) -> None:
        """Cancel a job, a whole run, or with an `id` alone its jobs in any run. Later jobs are untouched."""
        if id is None and not run:
            raise BadInput("Name a job's id or a run to cancel.")
        if id is None:
            target = run_hash(self.tenant, check_name("run", run, limits.NAME_BYTES))
        elif run is None:
            target = id_hash(self.tenant, check_name("id", id, limits.NAME_BYTES))
        else:
            target = job_key(self.tenant, *jobs.identify({"run": run, "id": id}))
        await cancels.cancel(self._connection, self.tenant, target)

    async def why_waiting(self, model: str) -> str | None:
        """What keeps the model's jobs from moving, such as a lack of workers; None if nothing does."""
        subject = self._names.why(Lane("standard", model, self.tenant))
        try:
            return await signals.ask(self._connection, subject, None, str) or None
        except NoResponders:
            return Fleet([], []).why_waiting(model, self.tenant)
        except BrokerUnavailable as error:
            return str(error).rstrip(".")


def _unix_seconds(deadline: datetime | timedelta | None) -> float | None:
    if deadline is None:
        return None
    if isinstance(deadline, timedelta):
        return time.time() + deadline.total_seconds()
    if isinstance(deadline, datetime):
        return deadline.timestamp()
    raise InvalidJob(f"`deadline` must be a datetime or a timedelta, not {type(deadline).__name__}.")
