"""A run over data in memory: the keywords of `run`, `score` and `embed` in Python, and the run itself."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Required, TypedDict

from jetfarm.errors import BadInput, RunStopped
from jetfarm.ingest.bulk.attempt import Attempt, Options
from jetfarm.ingest.bulk.extraction import generating
from jetfarm.ingest.bulk.journal import Journal, open_journal
from jetfarm.ingest.bulk.run import BulkRun
from jetfarm.ingest.bulk.shapes import EmbedTable, Length, ScoreTable, Shape
from jetfarm.ingest.bulk.tally import Tally
from jetfarm.ingest.bulk.target import check_writable
from jetfarm.ingest.bulk.template import Template
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.tables.frames import adopt
from jetfarm.ingest.tables.rows import Table
from jetfarm.protocol.money import nanos_of
from jetfarm.tasks import Tasks

if TYPE_CHECKING:
    from jetfarm.ingest.client import Farm

PROGRESS_EVERY_S = 1.0

_OPTIONS = ("truncate", "local_only", "limit", "retry_failed", "keep_going")

Verb = Literal["run", "score", "embed"]
FindFarm = Callable[[Sequence[str], bool], AbstractAsyncContextManager["Farm"]]  # for some models, if local only
Begin = Callable[[Table, Journal], Attempt]


class _Keywords(TypedDict, total=False):
    prompt: str
    output_prefix: str
    truncate: bool
    local_only: bool
    limit: int | None
    max_cost: Decimal | float | str | None
    journal: str | os.PathLike[str] | None
    retry_failed: bool
    keep_going: bool
    progress: Callable[[Tally], object] | None


class RunKeywords(_Keywords, total=False):
    model: str
    pipeline: str | os.PathLike[str] | None
    system: str | None
    max_tokens: int | None
    temperature: float
    schema: Mapping[str, Any] | str | os.PathLike[str] | type | None


class ScoreKeywords(_Keywords, total=False):
    model: Required[str]
    choices: Sequence[str] | None
    choices_column: str
    chat: bool
    system: str | None
    normalize_by: Length | None
    probabilities: bool
    best_text: bool
    label_column: str | None
    label_is: Literal["index", "text"] | None


class EmbedKeywords(_Keywords, total=False):
    model: Required[str]
    dimensions: int | None


_VERBS: Mapping[Verb, tuple[Mapping[str, object], Callable[..., Shape]]] = {
    "run": (RunKeywords.__annotations__, generating),
    "score": (ScoreKeywords.__annotations__, ScoreTable),
    "embed": (EmbedKeywords.__annotations__, EmbedTable),
}


async def run_frame(verb: Verb, data: object, keywords: Mapping[str, Any], find_farm: FindFarm) -> Any:
    known = _VERBS[verb][0]
    if unknown := keywords.keys() - known.keys():
        raise TypeError(f"{verb}() got an unexpected keyword argument {min(unknown)!r}")
    if "model" not in keywords and keywords.get("pipeline") is None:
        raise TypeError(f"{verb}() needs the keyword argument 'model'")
    try:
        given = {name: value for name, value in keywords.items() if value is not None}
        return await _run(data, keywords, _piped(given) if "pipeline" in given else _shaped(verb, keywords), find_farm)
    except (BadInput, RunStopped) as error:
        error.args = (_in_pythons_words(str(error), known),)
        raise


def _piped(given: Mapping[str, Any]) -> Begin:
    from jetfarm.ingest.pipeline import reading
    from jetfarm.ingest.pipeline.run import PipelineRun

    reading.refuse_step_flags(given)
    pipeline, options = reading.read(given["pipeline"]), _options(given)
    return lambda table, journal: PipelineRun(table, pipeline, journal, options, given.get("output_prefix", ""))


def _shaped(verb: Verb, keywords: Mapping[str, Any]) -> Begin:
    given = {name: value for name, value in keywords.items() if value is not None}
    own = {name: value for name, value in given.items() if name not in ("model", *_Keywords.__annotations__)}
    label_column, label_is = own.pop("label_column", None), own.pop("label_is", None)
    if hasattr(own.get("choices"), "tolist"):  # such as a column's unique values
        own["choices"] = own["choices"].tolist()
    template, prefix = Template(given.get("prompt", "{prompt}")), given.get("output_prefix", "")
    shape = _VERBS[verb][1](model_name=keywords["model"], template=template, prefix=prefix, **own)
    labels = Labels(label_column, own.get("choices"), own.get("choices_column", "choices"), label_is)
    options = _options(given, labels if label_column else None)
    return lambda table, journal: BulkRun(table, shape, journal, options)


def _options(given: Mapping[str, Any], labels: Labels | None = None) -> Options:
    return Options(
        **{name: given[name] for name in _OPTIONS if name in given},
        max_cost_nanos=nanos_of(given["max_cost"], "--max-cost") if "max_cost" in given else None,
        labels=labels,
    )


async def _run(data: object, keywords: Mapping[str, Any], begin: Begin, find_farm: FindFarm) -> Any:
    frame, progress = adopt(data), keywords.get("progress") or (lambda _: None)
    if path := Path(keywords["journal"]) if keywords.get("journal") else None:
        check_writable(path)
    with open_journal(path) as journal:
        run = begin(frame, journal)

        async def report() -> None:
            while True:
                await asyncio.sleep(PROGRESS_EVERY_S)
                progress(run.tally)

        await run.aside(run.survey)
        if run.has_jobs:
            async with find_farm(run.models, bool(keywords.get("local_only"))) as farm, Tasks() as tasks:
                tasks.spawn(report())
                await run.through(farm, path.stem if path else "python")
        extended = await run.aside(lambda: frame.with_columns(run.added, (values for _, values in run.rows())))
    progress(run.tally)
    return extended


def _in_pythons_words(message: str, keywords: Mapping[str, object]) -> str:
    def respell(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return f"`{name}`" if name in keywords else flag[0]

    message = re.sub(r"(?<!\S)--([a-z-]+)", respell, message)
    return message.replace("The same command", "Given a `journal`, the same call").replace("the command", "the call")
