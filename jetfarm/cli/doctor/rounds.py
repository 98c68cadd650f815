"""Runs the checks side by side, each within its time."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

from jetfarm.cli.doctor import models, services
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.extras import GATEWAY, require
from jetfarm.cli.place import Place
from jetfarm.errors import BadInput, JetfarmError
from jetfarm.protocol.findings import Finding, failed
from jetfarm.telemetry import spans

SERVICE_S = 20.0  # the most for the broker or the database, which answer at once or not at all


@dataclass(frozen=True)
class Asked:
    home: Path | None
    nats: str | None
    db: str | None
    config_path: Path | None
    tenant: str
    model: str | None
    flags: EngineFlags
    timeout_s: float


async def examine(asked: Asked) -> list[Finding]:
    try:
        place = Place(asked.home, asked.nats, asked.db, asked.config_path)
    except BadInput as error:
        rest = Finding("rest", "skip", "The config decides what the other checks look at.")
        return [Finding("config", "fail", str(error), "Correct the file: docs/configuration.md lists its keys."), rest]
    path = place.followed_path()
    findings = [Finding("config", "ok", f"{path} is valid." if path else "There is none, so the defaults hold.")]
    findings += _extras()
    service_s = min(asked.timeout_s, SERVICE_S)

    async def each_model() -> list[Finding]:
        """One after another, since each imports torch."""
        found: list[Finding] = []
        for checks in models.checks(place, asked.model, asked.flags):
            found += await _within(asked.timeout_s, "model", checks)
        return list(dict.fromkeys(found))  # models share their device

    groups = await asyncio.gather(
        _within(service_s, "broker", services.broker(place, asked.tenant)),
        _within(service_s, "database", services.database(place)),
        each_model(),
    )
    return findings + [finding for group in groups for finding in group]


async def _within(limit_s: float, check: str, checks: AsyncGenerator[Finding, None]) -> list[Finding]:
    """Keeps what was found before the time ran out."""
    found = []
    try:
        async with asyncio.timeout(limit_s), contextlib.aclosing(checks):
            async for finding in checks:
                found.append(finding)
    except TimeoutError:
        fix = "See whether the server or the network hangs. On a slow machine, raise --timeout."
        found.append(Finding(check, "fail", f"The check did not finish in {limit_s:g} s.", fix))
    return found


def _extras() -> list[Finding]:
    try:
        require("server", "sqlalchemy", "alembic", "prometheus_client", *GATEWAY)
        findings = [Finding("extras", "ok", "The `server` extra is installed.")]
    except JetfarmError:
        detail = "Without the `server` extra, this install can use a farm but not run one."
        findings = [Finding("extras", "warn", detail, "To run one: `pip install '.[all]'` in jetfarm's folder.")]
    if spans.is_asked_for():
        try:
            names = ", ".join(kind.__name__ for kind in spans.exporters())
            findings.append(Finding("tracing", "ok", f"Spans go through {names}. The collector is not tried."))
        except JetfarmError as error:
            findings.append(failed("tracing", error, "Install the extra, or unset the variables."))
    return findings
