"""The command that checks a set-up."""

from typing import Annotated

import typer

from jetfarm.cli import loop
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.options import MODEL, ConfigFile, Db, Home, Json, Nats, Tenant
from jetfarm.protocol.subjects import DEFAULT_TENANT


def doctor(
    *,
    model: Annotated[str | None, MODEL] = None,
    as_json: Json = False,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="For each check.")] = 120,
    flags: EngineFlags,
    # Not a Place, which would refuse a wrong config before it could be reported.
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config_path: ConfigFile = None,
    tenant: Tenant = DEFAULT_TENANT,
) -> None:
    """Check the config, broker, database, models, kernel and device, and say how to fix each. Changes nothing."""
    from jetfarm.cli.doctor import rounds, screen

    asked = rounds.Asked(home, nats, db, config_path, tenant, model, flags, timeout)
    findings = loop.run(rounds.examine(asked))
    print(screen.as_json(findings) if as_json else screen.as_text(findings))
    raise typer.Exit(int(not screen.is_sound(findings)))
