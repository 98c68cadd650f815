"""Commands that run a table through a farm."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from jetfarm.cli.choices import listed_choices
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.options import MODEL, MaxTokens, System, Tenant
from jetfarm.cli.place import Place
from jetfarm.cli.run_flags import RunFlags
from jetfarm.errors import BadInput
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import DEFAULT_TENANT

if TYPE_CHECKING:
    from jetfarm.ingest.bulk.shapes import Shape
    from jetfarm.ingest.tables.rows import Table


def run(
    *,
    files: RunFlags,
    model: Annotated[str | None, MODEL] = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Annotated[float | None, Option(min=0, max=2, show_default="0 for a table")] = None,
    schema: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON schema for the answers. Each of its fields gets a column.")
    ] = None,
    pipeline: Annotated[
        Path | None, Option(metavar="FILE", help="TOML: several steps for each row, with their models and prompts.")
    ] = None,
    flags: EngineFlags,
    tenant: Tenant = DEFAULT_TENANT,
    place: Place,
) -> None:
    """Generate an answer for each row of a table or of an OpenAI Batch file. The same command again resumes."""
    from jetfarm.cli import bulk
    from jetfarm.ingest.bulk import batch, extraction

    if pipeline is not None:
        from jetfarm.ingest.pipeline.reading import refuse_step_flags

        given = {"model": model, "prompt": files.prompt, "system": system, "max_tokens": max_tokens}
        refuse_step_flags(given | {"temperature": temperature, "schema": schema})
        raise typer.Exit(bulk.Command("run", files, place, tenant, flags).follow(pipeline))
    template = bulk.template_of(files)

    def shape_for(table: "Table") -> "Shape":
        if batch.is_batch(table, if_unknown=model is None and files.prompt is None):
            if files.prompt is not None or system is not None or files.output_prefix:
                raise BadInput(f"{table.name} is a Batch file, so --prompt, --system and --output-prefix do not apply.")
            if schema is not None:
                raise BadInput(
                    f"{table.name} is a Batch file: give its lines a `response_format` in place of --schema."
                )
            return batch.BatchFile(model_name=model, max_tokens=max_tokens, temperature=temperature)
        if model is None:
            raise BadInput(f"{table.name} is a table, so name the model with --model.")
        return extraction.generating(
            schema=schema,
            model_name=model,
            template=template,
            prefix=files.output_prefix,
            system=system,
            max_tokens=max_tokens,
            temperature=temperature or 0.0,
        )

    raise typer.Exit(bulk.Command("run", files, place, tenant, flags).carry_out(template.columns, shape_for))


def score(
    *,
    files: RunFlags,
    model: Annotated[str, MODEL],
    choices: Annotated[
        str | None, Option(metavar="a,b,c", help="For every row. Each follows the prompt as typed, spaces included.")
    ] = None,
    choices_file: Annotated[
        Path | None, Option(metavar="FILE", help="Likewise: a JSON list, or one on each line.")
    ] = None,
    choices_column: Annotated[str | None, Option(metavar="NAME", help="Holds a list.", show_default="choices")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user message, and score the answer.")] = False,
    system: System = None,
    normalize_by: Annotated[
        Literal["tokens", "characters"] | None, Option(help="Divide each score by its choice's length, for the best.")
    ] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add them, summing to 1 over the choices.")] = False,
    best_text: Annotated[bool, Option("--best-text", help="Add the best choice's text.")] = False,
    label_column: Annotated[str | None, Option(metavar="NAME", help="Report the accuracy against it.")] = None,
    label_is: Annotated[
        Literal["index", "text"] | None, Option(help="What a label gives, where it could be either.")
    ] = None,
    flags: EngineFlags,
    tenant: Tenant = DEFAULT_TENANT,
    place: Place,
) -> None:
    """Give each row the logprob of each of its choices, and the best one. The same command again resumes."""
    from jetfarm.cli import bulk
    from jetfarm.ingest.bulk.shapes import ScoreTable
    from jetfarm.ingest.compare.labels import Labels

    if label_is and not label_column:
        raise BadInput("--label-is goes with --label-column.")
    shape = ScoreTable(
        model_name=model,
        template=bulk.template_of(files),
        prefix=files.output_prefix,
        choices=listed_choices(choices, choices_file, choices_column),
        choices_column=choices_column or "choices",
        chat=chat,
        system=system,
        normalize_by=normalize_by,
        probabilities=probabilities,
        best_text=best_text,
    )
    labels = Labels(label_column, shape.choices, shape.choices_column, label_is) if label_column else None
    raise typer.Exit(bulk.Command("score", files, place, tenant, flags, labels).carry_out(shape.needs, lambda _: shape))


def embed(
    *,
    files: RunFlags,
    model: Annotated[str, MODEL],
    dimensions: Annotated[
        int | None, Option(min=1, max=limits.TOKEN_COUNT, metavar="N", help="Keep only the first N of each vector.")
    ] = None,
    flags: EngineFlags,
    tenant: Tenant = DEFAULT_TENANT,
    place: Place,
) -> None:
    """Give each row the embedding of its text. The same command again resumes."""
    from jetfarm.cli import bulk
    from jetfarm.ingest.bulk.shapes import EmbedTable

    template = bulk.template_of(files)
    shape = EmbedTable(model_name=model, template=template, prefix=files.output_prefix, dimensions=dimensions)
    raise typer.Exit(bulk.Command("embed", files, place, tenant, flags).carry_out(shape.needs, lambda _: shape))
