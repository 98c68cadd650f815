"""`jetfarm keys`: the commands for the gateway's keys."""

from typing import Annotated, Literal

from typer import Argument, Option

from jetfarm.cli.extras import require
from jetfarm.cli.options import Json
from jetfarm.cli.place import Place
from jetfarm.errors import BadInput


def create(
    *,
    tenant: Annotated[str | None, Option(help="Whose jobs, bills and limits its requests are.")] = None,
    operator: Annotated[
        bool, Option("--operator", help="In place of a tenant: it sees the whole farm on the page, and runs no jobs.")
    ] = False,
    models: Annotated[
        list[str] | None, Option("--model", help="A model or alias that it may use; repeatable.", show_default="all")
    ] = None,
    priority: Annotated[
        Literal["interactive", "standard", "bulk"], Option(help="The highest that it may use.")
    ] = "interactive",
    expires: Annotated[
        str | None, Option(metavar="WHEN", help="Such as 12h, 90d or 2031-01-31, in UTC.", show_default="never")
    ] = None,
    name: Annotated[str, Option(help="What it is for, to tell it from others.")] = "",
    place: Place,
) -> None:
    """Make a key and print it, this once. From the first key on, every gateway asks for one."""
    if operator == (tenant is not None):
        raise BadInput("Pass either --tenant NAME, for a key to the API, or --operator, for one to the whole page.")
    if operator and (models or priority != "interactive"):
        raise BadInput("An operator's key runs no jobs, so it takes no --model or --priority.")
    require("server", "sqlalchemy")
    from jetfarm.cli import keys

    keys.create(place, tenant, name, models, priority, expires)


def show(
    *,
    tenant: Annotated[str | None, Option(help="Only this tenant's keys.")] = None,
    as_json: Json = False,
    place: Place,
) -> None:
    """Show each key's id, what it allows, and whether it is active."""
    require("server", "sqlalchemy")
    from jetfarm.cli import keys

    keys.show(place, tenant, as_json=as_json)


def revoke(key: Annotated[str, Argument(metavar="ID", help="A key's id, or the key itself.")], *, place: Place) -> None:
    """End a key for good. Gateways refuse it within about a second."""
    require("server", "sqlalchemy")
    from jetfarm.cli import keys

    keys.revoke(place, key)
