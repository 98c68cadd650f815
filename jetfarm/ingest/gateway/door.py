"""The door that asks for keys. It answers from a copy of them all, so a known key never waits for the database."""

import asyncio
import contextlib
import ipaddress
import logging
import time
from typing import NamedTuple, NoReturn

from starlette.datastructures import Headers
from starlette.requests import Request

from jetfarm.db import keys
from jetfarm.db.database import Database
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway.callers import Caller
from jetfarm.ingest.gateway.refusals import Refusal

log = logging.getLogger(__name__)

READ_EVERY_S = 1.0
READ_GAP_S = 0.1  # the least between two readings, however many unknown keys come
UNKNOWN_KEY_WAIT_S = 2.0

_ANYONE = Caller()


class _Known(NamedTuple):
    key: keys.Key
    caller: Caller


class KeyDoor:
    """While the database is away, the keys that were read last stay good."""

    def __init__(self, db: Database, *, loopback: bool) -> None:
        self.started = asyncio.Event()  # the keys have been read once
        self.trouble = ""  # why they cannot be read, while they cannot
        self.any_created = False  # and never again, whatever becomes of the database
        self._db = db
        self._loopback = loopback
        self._known: dict[str, _Known] = {}  # by digest
        self._tally: keys.Tally | None = None
        self._read_s = 0.0
        self._wanted = asyncio.Event()
        self._next_reading = asyncio.Event()  # set when a reading that has not yet begun is over

    @property
    def needs_key(self) -> bool:
        return self.any_created or not self._loopback

    async def keep_reading(self) -> NoReturn:
        while True:
            reading, self._next_reading = self._next_reading, asyncio.Event()
            self._wanted.clear()
            await self._read()
            reading.set()
            await asyncio.sleep(READ_GAP_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READ_EVERY_S - READ_GAP_S):
                    await self._wanted.wait()

    async def _read(self) -> None:
        try:
            # The tally comes first: a change between the two is then read again, and never missed.
            tally = await asyncio.to_thread(keys.tally, self._db)
            if tally != self._tally:
                self._known, self._tally = await asyncio.to_thread(self._load), tally
        except JetfarmError as error:
            if not self.trouble:
                log.warning("%s The gateway goes on with the keys that it has read.", error)
            self.trouble = str(error)
            return
        if self.trouble:
            log.warning("The gateway can read its keys again.")
        self.trouble, self._read_s = "", time.monotonic()
        self.any_created |= bool(self._known)
        self.started.set()

    def _load(self) -> dict[str, _Known]:
        return {
            key.digest: _Known(
                key, Caller(key.tenant, None if key.models is None else frozenset(key.models), key.priority)
            )
            for key in keys.listed(self._db)
        }

    async def identify(self, request: Request) -> Caller:
        if (caller := await self._caller(request)).tenant == keys.OPERATOR:
            message = "An operator's key only opens the page. `jetfarm keys create --tenant` makes one for the API."
            raise Refusal(403, "operator_key", message)
        return caller

    async def viewer(self, request: Request) -> str | None:
        """The tenant whose part of the farm the request may see. None is the operator, who sees all."""
        caller = await self._caller(request)
        return None if caller is _ANYONE or caller.tenant == keys.OPERATOR else caller.tenant

    async def _caller(self, request: Request) -> Caller:
        if not self.started.is_set():
            raise _cannot_check()
        scheme, _, secret = request.headers.get("authorization", "").strip().partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        known, sure = None, True
        if keys.is_well_formed(secret) and not (known := self._known.get(digest := keys.digest_of(secret))):
            sure = await self._read_again()  # it may be a moment old, and the first of all
            known = self._known.get(digest)
        elif not (self.needs_key or self.trouble) and time.monotonic() - self._read_s > READ_GAP_S:
            await self._read_again()  # whoever has just created the first key counts on the door being shut
        if known:
            if (state := known.key.state(time.time())) != "active":
                raise _unauthorised("invalid_api_key", f"The key {known.key.id} is {state}. Ask for a new one.")
            return known.caller
        if not self.needs_key:
            _refuse_web_pages(request.headers)
            return _ANYONE
        if not sure:
            raise _cannot_check()
        if secret:
            raise _unauthorised(
                "invalid_api_key", "The key is not one of this farm's. `jetfarm keys create` makes one."
            )
        message = "Send a key, in the header `Authorization: Bearer KEY`. `jetfarm keys create` makes one."
        raise _unauthorised("missing_api_key", message)

    async def _read_again(self) -> bool:
        """Whether the copy is now as new as the moment of asking. All who wait share one reading."""
        self._wanted.set()
        try:
            async with asyncio.timeout(UNKNOWN_KEY_WAIT_S):
                await self._next_reading.wait()
        except TimeoutError:
            return False
        return not self.trouble


def _unauthorised(code: str, message: str) -> Refusal:
    return Refusal(401, code, message, headers={"www-authenticate": "Bearer"})


def _cannot_check() -> Refusal:
    return Refusal(503, "keys_unavailable", "The gateway cannot read its keys just now.", retry_after_s=1)


def _refuse_web_pages(headers: Headers) -> None:
    """A browser lets any page send requests to loopback, and read the answers once the page's own name points there."""
    host = headers.get("host", "").lower()
    if not _names_loopback(host):
        message = "Without keys, the Host header must be localhost or a loopback address. Use one, or create a key."
        raise Refusal(403, "host_not_allowed", message)
    own = f"http://{host}"
    if headers.get("origin", own).lower() != own or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise Refusal(403, "origin_not_allowed", "Without keys, no request with another site's Origin is served.")


def is_local(request: Request) -> bool:
    """Whether it comes from this machine, and neither through a proxy that says so nor from another site's page."""
    headers = request.headers
    if any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip", "via")):
        return False
    try:
        _refuse_web_pages(headers)
        return request.client is not None and ipaddress.ip_address(request.client.host).is_loopback
    except (Refusal, ValueError):
        return False


def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name in ("localhost", "127.0.0.1") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
