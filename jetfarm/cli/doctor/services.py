"""The checks of the broker and the database."""

import asyncio
import contextlib
import importlib.util
import os
import re
import shutil
from collections.abc import AsyncGenerator
from pathlib import Path

from jetfarm.broker import checkup
from jetfarm.broker.connection import Connection, NotPermitted, public_url
from jetfarm.cli.nats_binary import HOW_TO_INSTALL, VARIABLE, find_nats_server
from jetfarm.cli.place import Place
from jetfarm.config import MIB, Config
from jetfarm.errors import BadInput, JetfarmError
from jetfarm.protocol.findings import Finding, failed
from jetfarm.protocol.subjects import Subjects

DATABASE_S = 5.0
LOW_DISK_BYTES = 1024 * MIB


async def broker(place: Place, tenant: str) -> AsyncGenerator[Finding, None]:
    if not (place.nats or place.running()):
        yield await asyncio.to_thread(_binary)
        yield _home(place.home)
        return
    url, config = place.broker()
    if any(re.search("[/,]", login) for login in re.findall(r"://((?:(?!://).)*)@", url)):  # it could not be hidden
        yield Finding("broker", "fail", "The NATS URL is malformed.", "Put such a password under [nats] in a config.")
        return
    try:
        async with contextlib.AsyncExitStack() as stack:
            try:
                connection, of_roles = await _open(stack, url, config, None), True
            except NotPermitted:
                connection, of_roles = await _open(stack, url, config, tenant), False
            yield Finding("broker", "ok", f"NATS answers at {public_url(url)}.")
            yield checkup.version(connection)
            if not of_roles:
                detail = f"This login is for the tenant {tenant!r}. It cannot run a role, or look at the streams."
                yield Finding("broker.permissions", "warn", detail, "To check those, use the roles' login.")
                return
            async for finding in checkup.examine(connection, config.streams):
                yield finding
    except NotPermitted as error:
        fix = "Use the roles' login, or name this login's own tenant with --tenant."
        yield Finding("broker.permissions", "fail", failed("", error, "").detail, fix)
    except JetfarmError as error:
        yield failed("broker", error, "Check the server, and its address and login.")


async def _open(stack: contextlib.AsyncExitStack, url: str, config: Config, tenant: str | None) -> Connection:
    connection = Connection(url, Subjects(config.prefix), tenant, 0)
    await connection.open(config.nats)
    stack.push_async_callback(connection.close)
    return connection


def _binary() -> Finding:
    try:
        return Finding("broker", "ok", f"No farm is running. One would start {find_nats_server()}.")
    except JetfarmError as error:
        fix = f"Correct {VARIABLE}, or unset it." if os.environ.get(VARIABLE) else HOW_TO_INSTALL
        return Finding("broker", "fail", str(error).partition("\n")[0], fix)


def _home(home: Path) -> Finding:
    folder = next(each for each in (home, *home.parents) if os.path.exists(each))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        return Finding("broker.room", "fail", f"{folder} is no folder that you can write in.", "Pass another --home.")
    free = shutil.disk_usage(folder).free
    detail = f"The streams would lie in {home}, where {free // MIB:,} MiB are free."
    if free < LOW_DISK_BYTES:
        return Finding("broker.room", "warn", detail, "Free some space, or pass a --home on another disk.")
    return Finding("broker.room", "ok", detail)


async def database(place: Place) -> AsyncGenerator[Finding, None]:
    if not place.has_db():
        if place.nats:
            yield Finding("database", "skip", "Name the farm's database with --db to check it.")
        else:
            yield Finding("database", "ok", f"A farm would create {place.default_db}.")
    elif not all(map(importlib.util.find_spec, ("sqlalchemy", "psycopg"))):
        fix = "Run `pip install '.[server]'` in jetfarm's folder."
        yield Finding("database", "fail" if place.db else "skip", "Using it needs the `server` extra.", fix)
    else:
        yield await asyncio.to_thread(_database, place.db_url())


def _database(url: str) -> Finding:
    from jetfarm.db.database import Database, DatabaseUnavailable
    from jetfarm.db.tables import REVISION

    try:
        with contextlib.closing(Database(url, timeout_s=DATABASE_S)) as db:
            db.check()
            return Finding("database", "ok", f"{db} answers, and is migrated to revision {REVISION}.")
    except DatabaseUnavailable as error:
        fix = "Start the server, or correct the host, port, name and login in --db."
        return Finding("database", "fail", str(error), fix)
    except BadInput as error:
        return failed("database", error, "Correct --db.")
    except JetfarmError as error:
        return failed("database", error, "Check that --db names jetfarm's database, and that this user may read it.")
