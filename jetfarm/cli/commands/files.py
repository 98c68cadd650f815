"""The command that compares two outputs."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jetfarm.cli.choices import listed_choices
from jetfarm.cli.options import Json
from jetfarm.cli.place import Place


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
    choices_file: Annotated[Path | None, Option(metavar="FILE", help="Likewise.")] = None,
    choices_column: Annotated[str | None, Option(metavar="NAME", help="Likewise.", show_default="choices")] = None,
    output_prefix: Annotated[
        str | None, Option(metavar="TEXT", help="Of the new columns to compare.", show_default="that of the last ones")
    ] = None,
    examples: Annotated[int, Option(min=0, max=1000, help="How many of the rows that differ most to show.")] = 5,
    input_format: Annotated[str | None, Option(metavar="FORMAT", help="As for run, of both files.")] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="Likewise.")] = None,
    delimiter: Annotated[str | None, Option(metavar="CHAR", help="Likewise.")] = None,
    header_row: Annotated[int | None, Option(metavar="N", min=1, help="Likewise.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="Likewise.")] = None,
    as_json: Json = False,
    place: Place,  # every command takes its flags
) -> None:
    """Report how far two outputs of the same input agree, and how often each is right. Needs no farm."""
    from jetfarm.cli.comparison import describe
    from jetfarm.ingest.compare import comparison
    from jetfarm.ingest.compare.labels import Labels
    from jetfarm.ingest.tables.rows import ReadOptions

    labels = Labels(
        label_column, listed_choices(choices, choices_file, choices_column), choices_column or "choices", label_is
    )
    options = ReadOptions(
        input_format=input_format, encoding=encoding, delimiter=delimiter, header_row=header_row, sheet=sheet
    )
    report = comparison.compare(a, b, labels, prefix=output_prefix, examples=examples, options=options)
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else "\n".join(describe(report, a, b)))
