"""The commands and their flags. Each imports what it needs when it runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from jetfarm.cli import loop
from jetfarm.cli.options import (
    ConfigFile,
    Db,
    Device,
    Dtype,
    Engine,
    EngineFlags,
    Home,
    Host,
    Json,
    Nats,
    RolePort,
    Speculation,
    Tenant,
)
from jetfarm.cli.place import Place
from jetfarm.errors import BadInput
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import DEFAULT_TENANT, Subjects, check_name

app = typer.Typer(
    help="A batch inference farm on NATS JetStream: one result and one bill for every job.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
USE, ROLES = "Use a farm", "For deployments"
LOOPBACK = "127.0.0.1"


def _model(name: str | None) -> str | None:
    return name if name is None else check_name("model", name, limits.MODEL_BYTES)


def _column_prefix(text: str) -> str:
    return check_name("output prefix", text, limits.NAME_BYTES, may_be_empty=True)


MODEL = Option("--model", callback=_model, help="A Hugging Face name or a folder.")
Source = Annotated[Path, Argument(metavar="IN", help="JSON Lines.", show_default=False)]
Output = Annotated[Path, Option("-o", "--output", metavar="OUT", help="JSON Lines, in input order.")]
Prompt = Annotated[str | None, Option(metavar="TEMPLATE", help="Names columns as {column}.", show_default="{prompt}")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system message.")]
MaxTokens = Annotated[int | None, Option(min=1, max=limits.TOKEN_COUNT, show_default="to the end of the context")]
Summary = Annotated[Path | None, Option(metavar="FILE", help="Write rows, tokens, cost and seconds as JSON.")]
Truncate = Annotated[bool, Option("--truncate", help="Cut the middle of a prompt that is too long, rather than fail.")]
OutputPrefix = Annotated[
    str, Option(metavar="TEXT", callback=_column_prefix, help="Goes before the name of each new column.")
]
JobId = Annotated[str | None, Argument(metavar="[ID]", show_default=False)]


@app.command(rich_help_panel=USE)
def up(
    model: Annotated[str | None, MODEL] = None,
    workers: Annotated[int, Option(min=0, max=64, help="They share the machine's cores.")] = 1,
    port: Annotated[int, Option(min=0, max=65535, help="For health and metrics; 0 picks a free one.")] = 8000,
    nats_port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 4222,
    host: Host = LOOPBACK,
    engine: Engine = "torch",
    dtype: Dtype = "auto",
    device: Device = "auto",
    speculation: Speculation = "auto",
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Run a whole farm on this machine. Prints `ready` once it takes jobs."""
    from jetfarm.cli import farms

    if workers and model is None:
        raise BadInput("Name the model to serve with --model, or pass --workers 0.")
    flags = EngineFlags(engine, dtype, device, speculation)
    loop.run(farms.up(Place(home, nats, db, config), [model] * workers if model else [], flags, host, port, nats_port))


@app.command(rich_help_panel=USE)
def run(
    source: Source,
    output: Output,
    model: Annotated[str | None, MODEL] = None,
    prompt: Prompt = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Annotated[float | None, Option(min=0, max=2, show_default="0 for a table")] = None,
    truncate: Truncate = False,
    output_prefix: OutputPrefix = "",
    summary: Summary = None,
    engine: Engine = "torch",
    dtype: Dtype = "auto",
    device: Device = "auto",
    speculation: Speculation = "auto",
    tenant: Tenant = DEFAULT_TENANT,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Generate an answer for each row of a table or of an OpenAI Batch file."""
    from jetfarm.cli import bulk
    from jetfarm.ingest.bulk import shapes, survey
    from jetfarm.ingest.bulk.template import Template

    bulk.check_paths(source, output, summary)
    first = survey.first_row(source)
    shape: shapes.Shape
    if first is None or shapes.is_batch_row(first):
        if first and (prompt is not None or system is not None or output_prefix):
            raise BadInput(f"{source} is a Batch file, so --prompt, --system and --output-prefix do not apply.")
        shape = shapes.BatchFile(model_name=model, max_tokens=max_tokens, temperature=temperature, truncate=truncate)
    elif model is None:
        raise BadInput(f"{source} is a table, so name the model with --model.")
    else:
        shape = shapes.GenerateTable(
            model_name=model,
            template=Template("{prompt}" if prompt is None else prompt),
            prefix=output_prefix,
            truncate=truncate,
            system=system,
            max_tokens=max_tokens,
            temperature=temperature or 0.0,
        )
    place, flags = Place(home, nats, db, config), EngineFlags(engine, dtype, device, speculation)
    raise typer.Exit(bulk.run_file(place, tenant, flags, source, output, shape, summary))


@app.command(rich_help_panel=USE)
def score(
    source: Source,
    output: Output,
    model: Annotated[str, MODEL],
    prompt: Prompt = None,
    choices: Annotated[
        str | None, Option(metavar="a,b,c", help="For every row. Each follows the prompt as typed, spaces included.")
    ] = None,
    choices_column: Annotated[str | None, Option(metavar="NAME", help="Holds a list.", show_default="choices")] = None,
    truncate: Truncate = False,
    output_prefix: OutputPrefix = "",
    summary: Summary = None,
    engine: Engine = "torch",
    dtype: Dtype = "auto",
    device: Device = "auto",
    speculation: Speculation = "auto",
    tenant: Tenant = DEFAULT_TENANT,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Give each row the logprob of each of its choices, and the best one."""
    from jetfarm.cli import bulk
    from jetfarm.ingest.bulk import shapes, survey
    from jetfarm.ingest.bulk.template import Template

    if choices is not None and choices_column is not None:
        raise BadInput("Pass --choices or --choices-column, not both.")
    if choices is not None and not all(choices.split(",")):
        raise BadInput("--choices holds an empty choice. Check for a stray comma.")
    bulk.check_paths(source, output, summary)
    survey.first_row(source)
    shape = shapes.ScoreTable(
        model_name=model,
        template=Template("{prompt}" if prompt is None else prompt),
        prefix=output_prefix,
        truncate=truncate,
        choices=None if choices is None else choices.split(","),
        choices_column=choices_column or "choices",
    )
    place, flags = Place(home, nats, db, config), EngineFlags(engine, dtype, device, speculation)
    raise typer.Exit(bulk.run_file(place, tenant, flags, source, output, shape, summary))


@app.command(rich_help_panel=USE)
def submit(
    text: Annotated[str, Argument(help="The user's message.", show_default=False)],
    model: Annotated[str, MODEL],
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Annotated[float, Option(min=0, max=2)] = 1.0,
    seed: int | None = None,
    priority: Annotated[
        Literal["interactive", "standard", "bulk"] | None, Option(show_default="interactive; standard with --detach")
    ] = None,
    run: Annotated[str, Option(metavar="NAME", help="The run that the job belongs to.")] = "",
    job_id: Annotated[str | None, Option("--id", help="The same id again gives the same result.")] = None,
    detach: Annotated[bool, Option("--detach", help="Print the job's id, and do not wait.")] = False,
    engine: Engine = "torch",
    dtype: Dtype = "auto",
    device: Device = "auto",
    speculation: Speculation = "auto",
    tenant: Tenant = DEFAULT_TENANT,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Send one message, and stream the answer."""
    from jetfarm.cli import jobs

    messages = [] if system is None else [{"role": "system", "content": system}]
    arguments = {
        "messages": [*messages, {"role": "user", "content": text}],
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
        "priority": priority or ("standard" if detach else "interactive"),
        "run": run,
        "id": job_id,
    }
    place, flags = Place(home, nats, db, config), EngineFlags(engine, dtype, device, speculation)
    loop.run(jobs.submit(place, tenant, flags, model, arguments, detach=detach))


@app.command(rich_help_panel=USE)
def results(
    job_id: JobId = None,
    run: Annotated[str | None, Option(metavar="NAME", help="Only this run's.")] = None,
    follow: Annotated[bool, Option("--follow", help="Wait for the job's result, or for more results.")] = False,
    tenant: Tenant = DEFAULT_TENANT,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Print stored results as JSON Lines."""
    from jetfarm.cli import jobs

    loop.run(jobs.results(Place(home, nats, db, config), tenant, job_id, run, follow=follow))


@app.command(rich_help_panel=USE)
def cancel(
    job_id: JobId = None,
    run: Annotated[str | None, Option(metavar="NAME", help="Only in this run; with no ID, all its jobs.")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Cancel a job or a run. Tokens already used are billed."""
    from jetfarm.cli import jobs

    loop.run(jobs.cancel(Place(home, nats, db, config), tenant, job_id, run))


@app.command(rich_help_panel=USE)
def status(
    as_json: Json = False, home: Home = None, nats: Nats = None, db: Db = None, config: ConfigFile = None
) -> None:
    """Show workers, queues, and why any job is waiting."""
    from jetfarm.cli import reports

    loop.run(reports.status(Place(home, nats, db, config), as_json=as_json))


@app.command(rich_help_panel=USE)
def usage(
    by: Annotated[Literal["tenant", "model", "run", "day"], Option(help="Days are in UTC.")] = "tenant",
    tenant: Annotated[str | None, Option(help="Only this tenant's bills.")] = None,
    run: Annotated[str | None, Option(metavar="NAME", help="Only this run's bills.")] = None,
    as_json: Json = False,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Add up the bills."""
    from jetfarm.cli import reports

    loop.run(reports.usage(Place(home, nats, db, config), by, tenant, run, as_json=as_json))


@app.command(rich_help_panel=USE)
def audit(
    wait: Annotated[float, Option(min=0, metavar="SECONDS", help="How long the ledger may take to catch up.")] = 30,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """List every difference between the retained results and the bills. Exits with 1 if there is one."""
    from jetfarm.cli import reports

    raise typer.Exit(loop.run(reports.audit(Place(home, nats, db, config), wait, as_json=as_json)))


@app.command(rich_help_panel=ROLES)
def dispatcher(
    port: RolePort = 0,
    host: Host = LOOPBACK,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Create the streams, and pack jobs into batches for workers. More than one gives standbys."""
    from jetfarm.cli.launcher import require

    require("server", "prometheus_client")
    from jetfarm.cli import roles

    loop.run(roles.serve_dispatcher(Place(home, nats, db, config), host, port))


@app.command(rich_help_panel=ROLES)
def worker(
    model: Annotated[str, MODEL],
    engine: Engine = "torch",
    dtype: Dtype = "auto",
    device: Device = "auto",
    speculation: Speculation = "auto",
    threads: Annotated[int | None, Option(min=1, max=1024, show_default="every core")] = None,
    port: RolePort = 0,
    host: Host = LOOPBACK,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Serve one model. SIGTERM drains it."""
    from jetfarm.cli.launcher import require

    require("torch", "torch", "transformers", "prometheus_client")
    from jetfarm.cli import roles

    load = roles.engine_loader(model, EngineFlags(engine, dtype, device, speculation), threads)
    loop.run(roles.serve_worker(Place(home, nats, db, config), host, port, model, load))


@app.command(rich_help_panel=ROLES)
def ledger(
    port: RolePort = 0,
    host: Host = LOOPBACK,
    home: Home = None,
    nats: Nats = None,
    db: Db = None,
    config: ConfigFile = None,
) -> None:
    """Bill each result once, and apply retention. More than one gives standbys."""
    from jetfarm.cli.launcher import require

    require("server", "sqlalchemy", "prometheus_client")
    from jetfarm.cli import roles

    loop.run(roles.serve_ledger(Place(home, nats, db, config), host, port))


@app.command(rich_help_panel=ROLES)
def migrate(home: Home = None, nats: Nats = None, db: Db = None, config: ConfigFile = None) -> None:
    """Create the billing tables, or bring them up to date."""
    from jetfarm.cli import launcher

    launcher.require("server", "sqlalchemy")
    print(f"{launcher.migrate(Place(home, nats, db, config).db_url())} is up to date.")


@app.command(rich_help_panel=ROLES)
def permissions(home: Home = None, nats: Nats = None, db: Db = None, config: ConfigFile = None) -> None:
    """Print nats-server accounts that keep the config's tenants apart."""
    from jetfarm.broker.permissions import accounts

    settings = Place(home, nats, db, config).config
    if not settings.tenants:
        raise BadInput("Name each tenant in a --config file, with a line such as [tenants.acme].")
    print(accounts(Subjects(settings.prefix), settings.tenants), end="")
