"""The flags that commands share. Importing this is cheap, so that `--help` answers at once."""

from pathlib import Path
from typing import Annotated

from typer import Option

from jetfarm.protocol import limits
from jetfarm.protocol.subjects import check_name

LOOPBACK = "127.0.0.1"
_WHERE = "Which farm"

Home = Annotated[
    Path | None,
    Option(
        envvar="JETFARM_HOME",
        metavar="DIR",
        help="Where a one-machine farm keeps its queue and bills.",
        show_default="your data folder",
        rich_help_panel=_WHERE,
    ),
]
Nats = Annotated[
    str | None,
    Option(envvar="JETFARM_NATS", metavar="URL", help="The broker, if not the home's own.", rich_help_panel=_WHERE),
]
Db = Annotated[
    str | None,
    Option(
        envvar="JETFARM_DB",
        metavar="URL",
        help="postgresql://... or sqlite:///...",
        show_default="SQLite in the home",
        rich_help_panel=_WHERE,
    ),
]
ConfigFile = Annotated[
    Path | None,
    Option(
        "--config",
        envvar="JETFARM_CONFIG",
        metavar="FILE",
        help="TOML: models, aliases, prices, tenants, limits.",
        rich_help_panel=_WHERE,
    ),
]
Tenant = Annotated[str, Option(envvar="JETFARM_TENANT", help="Whose jobs these are.", rich_help_panel=_WHERE)]


def _model(name: str | None) -> str | None:
    return name if name is None else check_name("model", name, limits.MODEL_BYTES)


MODEL = Option("--model", callback=_model, help="A Hugging Face name, a folder, or a name in the config.")
Host = Annotated[str, Option(help="The address that serves health and metrics.")]
Port = Annotated[int, Option(min=0, max=65535, help="For health and metrics; 0 picks a free one.")]
MetricsHost = Annotated[str, Option(help="The address of --metrics-port. Keep it from tenants.")]
MetricsPort = Annotated[
    int | None, Option(min=0, max=65535, help="A further port, for the operator, that serves all metrics.")
]
ApiHost = Annotated[str, Option(help="For the API, health and metrics. Off loopback it needs keys.")]
ApiPort = Annotated[int, Option(min=0, max=65535, help="For the API, health and metrics; 0 picks a free one.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system message.")]
MaxTokens = Annotated[int | None, Option(min=1, max=limits.TOKEN_COUNT, show_default="to the end of the context")]
LocalOnly = Annotated[bool, Option("--local-only", help="Never send the work to an outside provider.")]
