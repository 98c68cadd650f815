"""The `jetfarm` program: its commands, in the order that `--help` lists them."""

from collections.abc import Callable

import typer

from jetfarm.cli.commands import checks, deployment, farm, files, jobs, keys, runs
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.groups import with_groups
from jetfarm.cli.place import Place
from jetfarm.cli.run_flags import RunFlags

app = typer.Typer(
    help="A batch inference farm on NATS JetStream: one result and one bill for every job.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Use a farm": (
        farm.up,
        runs.run,
        runs.score,
        runs.embed,
        files.compare,
        jobs.submit,
        jobs.results,
        jobs.cancel,
        farm.status,
        farm.usage,
        farm.audit,
        checks.doctor,
    ),
    "For deployments": (
        deployment.dispatcher,
        deployment.worker,
        deployment.ledger,
        deployment.gateway,
        deployment.migrate,
        deployment.rebill,
        deployment.permissions,
    ),
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(with_groups(command, Place, EngineFlags, RunFlags))

KEYS: dict[str, Callable[..., None]] = {"create": keys.create, "list": keys.show, "revoke": keys.revoke}
keys_app = typer.Typer(help="Create, list and revoke the gateway's keys.", no_args_is_help=True)
for name, command in KEYS.items():
    keys_app.command(name)(with_groups(command, Place))
app.add_typer(keys_app, name="keys", rich_help_panel="Use a farm")
