"""The provider as jobs meet it: they wait their turn, and learn whether a failure was theirs. For one event loop."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Callable

import aiohttp

from jetfarm.config import ProviderSettings
from jetfarm.protocol.bodies import Body, ScoreBody
from jetfarm.protocol.traces import Trace
from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.upstream import payloads, scoring
from jetfarm.workers.engines.upstream.address import Address
from jetfarm.workers.engines.upstream.calls import Call, Habits
from jetfarm.workers.engines.upstream.dialects import Profile
from jetfarm.workers.engines.upstream.endpoint import Endpoint
from jetfarm.workers.engines.upstream.faults import Blame, Fault
from jetfarm.workers.engines.upstream.health import LONGEST_PROBE_GAP_S, LOST_JOBS, Health
from jetfarm.workers.engines.upstream.pacing import PROBE, Pacer, Turn, backoff_s
from jetfarm.workers.engines.upstream.survey import survey

log = logging.getLogger(__name__)

FIRST_CONCURRENCY = 32  # with an outside provider; one's own server queues what it cannot run
PROBE_S = 30.0
PROBE_GAP_S = 0.2


class Provider:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        address: Address,
        settings: ProviderSettings,
        profile: Profile,
        on_pause: Callable[[], None],
    ) -> None:
        self.profile = profile
        self.paused = ""
        self._session = session
        self._address = address
        self._settings = settings
        self._on_pause = on_pause
        first = FIRST_CONCURRENCY if settings.outside else settings.concurrency
        self._pacer = Pacer(settings.concurrency, first, settings.requests_per_minute, settings.tokens_per_minute)
        self._health = Health()
        self._habits = Habits()
        self._surveyed = False
        self._next_check_s = 0.0
        self._turns: dict[Turn, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._doubts: dict[str, asyncio.Event] = {}  # by kind; each is set by a probe that starts after it was made
        self._doubted = asyncio.Event()

    @property
    def slots(self) -> int:
        return self._pacer.slots(time.monotonic())

    def call(self, tenant: str, body: Body) -> Call:
        return Call(self.profile, self._habits, tenant, body)

    def quote(self, fault: Fault) -> str:
        return self._address.scrub(fault.cause).rstrip(".")

    async def start(self) -> None:
        """Raises Misconfigured. A provider that is down is left paused, for `watch` to wait for."""
        if not await self._check(self.profile.kinds[0]):
            self.doubt(self.profile.kinds[0])

    @contextlib.asynccontextmanager
    async def turn(
        self, priority: int, order: int, body: Body, call: Call, trace: Trace | None = None
    ) -> AsyncIterator[Endpoint]:
        """Wait until the job may be sent, and hold its slot meanwhile. Raises Fault."""
        tokens = payloads.guess_prompt_tokens(body) + payloads.guess_answer_tokens(body)
        requests = scoring.requests_for(body) if isinstance(body, ScoreBody) else 1 + payloads.needs_recital(body)
        turn = Turn(priority, order, tokens, requests)
        limit_s = min(self._settings.timeout_s, PROBE_S if priority == PROBE else math.inf)
        admitted = self._turns[turn] = asyncio.Event()
        self._pacer.enqueue(turn)
        used = None
        try:
            self.advance()
            await admitted.wait()
            async with asyncio.timeout(limit_s):
                yield Endpoint(
                    self._session,
                    self._address,
                    lambda told: self._pacer.told(turn, told, time.monotonic()),
                    None
                    if self._settings.outside
                    else trace,  # a producer's ids and state are no business of a third party
                )
            if not isinstance(body, ScoreBody):
                used = call.usage.prompt_tokens + call.usage.completion_tokens
            if priority != PROBE:
                self._pacer.succeeded()
                self._health.job_succeeded(time.monotonic())
        except TimeoutError:
            raise Fault(Blame.UNREACHABLE, f"no whole answer within {limit_s:g} s", "provider_timeout") from None
        except Fault as fault:
            if fault.blame is Blame.THROTTLED or fault.retry_after_s:
                self._pacer.throttled(turn, fault.retry_after_s, time.monotonic(), random.random())
            used = None if call.usage.prompt_tokens else 0  # what was never answered is not counted
            raise
        finally:
            del self._turns[turn]
            self._pacer.finish(turn, used)
            asyncio.get_running_loop().call_soon(self.advance)  # once the job has acted on how its turn ended

    def doubt(self, kind: str) -> asyncio.Event:
        """Ask for a probe. The event is set once the provider is known to serve that kind."""
        self._doubted.set()
        return self._doubts.setdefault(kind, asyncio.Event())

    def lost_job(self, fault: Fault, arrived_s: float) -> None:
        reason = f"{self._address.shown} failed {LOST_JOBS} jobs in a row, the last with {self.quote(fault)}"
        self._health.job_lost(reason, arrived_s, time.monotonic())
        self.advance()

    def advance(self) -> None:
        """Start the turns that are due, and pause or resume."""
        now_s = time.monotonic()
        for turn in self._pacer.admit(now_s):
            self._turns[turn].set()
        if self._timer:
            self._timer.cancel()
        if self._pacer.wake_s < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self._pacer.wake_s - now_s, self.advance)
        was, self.paused = self.paused, self._health.why_paused(now_s)
        if not self.paused and now_s < self._pacer.barred_until_s:
            self.paused = f"{self._address.shown} is at its rate limit"
        if self.paused and not was:
            log.warning("Taking no jobs for now: %s.", self.paused)
            self._on_pause()
        elif was and not self.paused:
            log.info("Taking jobs for %s again.", self._address.shown)

    async def watch(self) -> None:
        """Answer doubts, one probe at a time. Raises Misconfigured."""
        while True:
            await self._doubted.wait()
            kind = next(iter(self._doubts))
            vouched = self._doubts.pop(kind)
            if not self._doubts:
                self._doubted.clear()
            while True:
                await asyncio.sleep(self._next_check_s - time.monotonic())
                if await self._check(kind):
                    break
            vouched.set()

    async def _check(self, kind: str) -> bool:
        try:
            await (self._probe(kind) if self._surveyed else self._survey())
        except Fault as fault:
            # Once the settings have worked, a strange page or status is more likely a proxy's than their fault.
            if fault.blame is Blame.SETTINGS and (fault.explicit or not self._health.has_served):
                raise self._misconfigured(fault, kind) from None
            if fault.blame is not Blame.JOB:  # a provider that finds fault with the request is at work
                self._health.probe_failed(fault.blame, self._outage(fault), certain=not self._surveyed)
                gap_s = backoff_s(self._health.failed_probes, random.random(), LONGEST_PROBE_GAP_S)
                self._next_check_s = time.monotonic() + max(gap_s, fault.retry_after_s or 0)
                self.advance()
                return False
        if self._health.down:
            self._pacer.restart()
        self._health.probe_succeeded()
        self._next_check_s = time.monotonic() + PROBE_GAP_S
        self.advance()
        return True

    async def _probe(self, kind: str) -> None:
        body = payloads.PROBES[kind]
        call = self.call("", body)
        async with self.turn(PROBE, 0, body, call) as endpoint:
            await call.run(endpoint)

    async def _survey(self) -> None:
        limit_s = min(self._settings.timeout_s, PROBE_S)
        try:
            async with asyncio.timeout(limit_s):
                self.profile = await survey(Endpoint(self._session, self._address), self._settings, self.profile)
        except TimeoutError:
            raise Fault(Blame.UNREACHABLE, f"no answer within {limit_s:g} s") from None
        self._surveyed = True

    def _outage(self, fault: Fault) -> str:
        states = {Blame.QUOTA: "wants payment or a higher quota", Blame.THROTTLED: "is turning requests away"}
        return f"{self._address.shown} {states.get(fault.blame, 'is down')}: {self.quote(fault)}"

    def _misconfigured(self, fault: Fault, kind: str) -> Misconfigured:
        variable = self._settings.key_env
        if fault.status in (401, 403) or "api key" in fault.cause.lower():
            advice = f"Check the key in {variable}" if variable else "Set `key_env` to the variable that holds the key"
        else:
            advice = "Check `url`, which usually ends in /v1, and `model`" + (", and `kinds`" if self._surveyed else "")
        asked = f"{kind} requests for {self.profile.model!r}" if self._surveyed else repr(self.profile.model)
        return Misconfigured(f"{self._address.shown} will not serve {asked}: {self.quote(fault)}. {advice}.")
