"""The flags that `run`, `score` and `embed` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jetfarm.cli.options import LocalOnly


def _trying(name: str, text: str, **more: Any) -> Any:
    return Option(name, help=text, rich_help_panel="Trying and resuming", **more)


def _file(name: str, text: str, **more: Any) -> Any:
    return Option(name, help=text, rich_help_panel="Files (found out, unless that is ambiguous)", **more)


@dataclass(frozen=True)
class RunFlags:
    source: Annotated[
        str,
        Argument(
            metavar="IN",
            help="JSON Lines, JSON, CSV, TSV, Parquet or xlsx: a file, a folder, a quoted glob, a URL, or - for stdin.",
            show_default=False,
        ),
    ]
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT", help="In input order, and in its extension's format.")
    ] = None
    prompt: Annotated[
        str | None, Option(metavar="TEMPLATE", help="Names columns as {column}.", show_default="{prompt}")
    ] = None
    truncate: Annotated[bool, Option("--truncate", help="Cut a prompt that is too long, rather than fail.")] = False
    output_prefix: Annotated[str, Option(metavar="TEXT", help="Goes before the name of each new column.")] = ""
    summary: Annotated[Path | None, Option(metavar="FILE", help="Write rows, tokens, cost and seconds as JSON.")] = None
    local_only: LocalOnly = False

    dry_run: Annotated[bool, _trying("--dry-run", "Show prompts, tokens, cost and long rows, and run nothing.")] = False
    limit: Annotated[int | None, _trying("--limit", "Only the first N rows.", metavar="N", min=1, max=2**62)] = None
    max_cost: Annotated[
        str | None, _trying("--max-cost", "Stop before the run, over all its tries, costs more.", metavar="AMOUNT")
    ] = None
    detach: Annotated[bool, _trying("--detach", "Leave the run to a standing farm, to collect it later.")] = False
    retry_failed: Annotated[bool, _trying("--retry-failed", "Run the rows that failed again, and no others.")] = False
    keep_going: Annotated[bool, _trying("--keep-going", "Do not stop when all the first rows fail.")] = False
    restart: Annotated[bool, _trying("--restart", "Forget earlier tries, and run every row again.")] = False
    overwrite: Annotated[bool, _trying("--overwrite", "Replace an output that is not this run's.")] = False

    input_format: Annotated[
        str | None, _file("--input-format", "jsonl, json, csv, tsv, parquet or xlsx.", metavar="FORMAT")
    ] = None
    encoding: Annotated[str | None, _file("--encoding", "Such as utf-8, utf-16 or cp1252.", metavar="NAME")] = None
    delimiter: Annotated[str | None, _file("--delimiter", "One character, or the word tab.", metavar="CHAR")] = None
    header_row: Annotated[
        int | None, _file("--header-row", "The line or row that names the columns.", metavar="N", min=1)
    ] = None
    sheet: Annotated[
        str | None, _file("--sheet", "Of an xlsx file; or the key of the array in a JSON object.", metavar="NAME")
    ] = None
    no_formula_guard: Annotated[
        bool, _file("--no-formula-guard", "In CSV, put no ' before model output that looks like a formula.")
    ] = False
