"""Commands that run a file through a farm, and compare what came of it."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.options import MODEL, Json, LocalOnly, MaxTokens, System, Tenant
from jetfarm.cli.place import Place
from jetfarm.errors import BadInput
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import DEFAULT_TENANT, check_name


def _column_prefix(text: str) -> str:
    return check_name("output prefix", text, limits.NAME_BYTES, may_be_empty=True)


def _choices(choices: str | None, column: str | None) -> list[str] | None:
    if choices is None:
        return None
    if column is not None:
        raise BadInput("Pass --choices or --choices-column, not both.")
    if not all(choices.split(",")):
        raise BadInput("--choices holds an empty choice. Check for a stray comma.")
    return choices.split(",")


Source = Annotated[Path, Argument(metavar="IN", help="JSON Lines.", show_default=False)]
Output = Annotated[Path, Option("-o", "--output", metavar="OUT", help="JSON Lines, in input order.")]
Prompt = Annotated[str | None, Option(metavar="TEMPLATE", help="Names columns as {column}.", show_default="{prompt}")]
Summary = Annotated[Path | None, Option(metavar="FILE", help="Write rows, tokens, cost and seconds as JSON.")]
Truncate = Annotated[bool, Option("--truncate", help="Cut the middle of a prompt that is too long, rather than fail.")]
OutputPrefix = Annotated[
    str, Option(metavar="TEXT", callback=_column_prefix, help="Goes before the name of each new column.")
]


def run(
    *,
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
    local_only: LocalOnly = False,
    flags: EngineFlags,
    tenant: Tenant = DEFAULT_TENANT,
    place: Place,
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
    raise typer.Exit(bulk.run_file(place, tenant, flags, source, output, shape, summary, local_only=local_only))


def score(
    *,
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
    local_only: LocalOnly = False,
    flags: EngineFlags,
    tenant: Tenant = DEFAULT_TENANT,
    place: Place,
) -> None:
    """Give each row the logprob of each of its choices, and the best one."""
    from jetfarm.cli import bulk
    from jetfarm.ingest.bulk import shapes, survey
    from jetfarm.ingest.bulk.template import Template

    listed = _choices(choices, choices_column)
    bulk.check_paths(source, output, summary)
    survey.first_row(source)
    shape = shapes.ScoreTable(
        model_name=model,
        template=Template("{prompt}" if prompt is None else prompt),
        prefix=output_prefix,
        truncate=truncate,
        choices=listed,
        choices_column=choices_column or "choices",
    )
    raise typer.Exit(bulk.run_file(place, tenant, flags, source, output, shape, summary, local_only=local_only))


def compare(
    *,
    a: Annotated[str, Argument(metavar="A", help="An output of run, score or embed.", show_default=False)],
    b: Annotated[str, Argument(metavar="B", help="Another, from the same input.", show_default=False)],
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="Holds the right answer; '' for none.", show_default="label, if any")
    ] = None,
    label_is: Annotated[
        Literal["index", "text"] | None, Option(help="What a score's label gives, where it could be either.")
    ] = None,
    choices: Annotated[str | None, Option(metavar="a,b,c", help="As for score, if labels give their text.")] = None,
    choices_column: Annotated[str | None, Option(metavar="NAME", help="Likewise.", show_default="choices")] = None,
    output_prefix: Annotated[
        str | None, Option(metavar="TEXT", help="Of the new columns to compare.", show_default="that of the last ones")
    ] = None,
    examples: Annotated[int, Option(min=0, max=1000, help="How many of the rows that differ most to show.")] = 5,
    as_json: Json = False,
    place: Place,  # every command takes its flags
) -> None:
    """Report how far two outputs of the same input agree, and how often each is right. Needs no farm."""
    from jetfarm.cli.comparison import describe
    from jetfarm.ingest.compare import comparison
    from jetfarm.ingest.compare.labels import Labels

    labels = Labels(label_column, _choices(choices, choices_column), choices_column or "choices", label_is)
    report = comparison.compare(a, b, labels, prefix=output_prefix, examples=examples)
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else "\n".join(describe(report, a, b)))
