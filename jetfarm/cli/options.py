"""The flags that commands share. Importing this is cheap, so that `--help` answers at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

_WHERE, _ENGINE = "Which farm", "Engine (of a farm that the command starts)"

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
        help="TOML: prices, tenants, limits.",
        rich_help_panel=_WHERE,
    ),
]
Tenant = Annotated[str, Option(envvar="JETFARM_TENANT", help="Whose jobs these are.", rich_help_panel=_WHERE)]

Engine = Annotated[Literal["torch"], Option(rich_help_panel=_ENGINE)]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    Option(help="auto follows the hardware.", rich_help_panel=_ENGINE),
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=_ENGINE)]
Speculation = Annotated[
    Literal["auto", "off"], Option(help="auto drafts tokens while that pays.", rich_help_panel=_ENGINE)
]

Host = Annotated[str, Option(help="The address that serves health and metrics.")]
RolePort = Annotated[int, Option(min=0, max=65535, help="For health and metrics; 0 picks a free one.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class EngineFlags:
    engine: str
    dtype: str
    device: str
    speculation: str

    def arguments(self) -> list[str]:
        return [f"--{name}={value}" for name, value in vars(self).items()]

    def given(self) -> list[str]:
        """Those that differ from their defaults."""
        return [flag for flag in self.arguments() if not flag.endswith(("=auto", "=torch"))]
