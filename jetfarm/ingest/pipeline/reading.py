"""From a pipeline's file to its steps. Each mistake that the file alone shows is refused here, with its line."""

import contextlib
import graphlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.extraction import generating
from jetfarm.ingest.bulk.shapes import EmbedTable, Length, RerankTable, ScoreTable
from jetfarm.ingest.bulk.template import Template
from jetfarm.ingest.pipeline import steps
from jetfarm.ingest.pipeline.conditions import Condition
from jetfarm.ingest.pipeline.source import Source, hint
from jetfarm.ingest.pipeline.steps import CONFIDENCE, RANKED, First, ModelStep, Prose, Rerank, Step
from jetfarm.ingest.tables.rows import Kind, NewColumn, folded
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import Positive

MOST_STEPS = 32
MOST_TOP = limits.RERANK_DOCUMENTS
STEP_FLAGS = ("model", "prompt", "system", "max_tokens", "temperature", "schema")

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")

Top = Annotated[int, Meta(ge=1, le=MOST_TOP)]


class _Keys(msgspec.Struct, kw_only=True):
    kind: str
    when: str | list[str] = []


class _ModelKeys(_Keys, kw_only=True):
    model: str
    prompt: str
    truncate: bool = False


class _Generate(_ModelKeys, kw_only=True):
    system: str | None = None
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    schema: str | dict[str, Any] | None = None
    confidence: bool = False


class _Score(_ModelKeys, kw_only=True):
    choices: Annotated[list[str], Meta(min_length=1, max_length=limits.SCORE_CHOICES)] | None = None
    choices_column: str | None = None
    chat: bool = False
    system: str | None = None
    normalize_by: Length | None = None


class _Embed(_ModelKeys, kw_only=True):
    dimensions: Positive | None = None


class _Retrieve(_ModelKeys, kw_only=True):
    corpus: str
    document: str
    id_column: str | None = None
    top: Top = 10


class _Rerank(_ModelKeys, kw_only=True):
    documents_column: str
    top: Top | None = None


class _First(_Keys, kw_only=True):
    of: Annotated[list[str], Meta(min_length=1)]


_KINDS: Mapping[str, type[_Keys]] = {
    "generate": _Generate,
    "score": _Score,
    "embed": _Embed,
    "retrieve": _Retrieve,
    "rerank": _Rerank,
    "first": _First,
}


@dataclass(frozen=True)
class Pipeline:
    source: Source
    steps: Mapping[str, Step]  # in the file's order
    order: Sequence[Step]  # each after those that it reads
    outputs: Mapping[str, tuple[str, int]]  # for each `step.field`, its step and its position
    columns: Sequence[str]  # of the input

    def place(self, step: str, key: str = "", near: str = "") -> str:
        return _place(self.source, step, key, near)

    @property
    def corpora(self) -> list[Path]:
        return [step.corpus.path for step in self.order if isinstance(step, steps.Retrieve)]

    def columns_behind(self, step: Step) -> list[str]:
        """Those that its prompt is made from, by way of other steps too."""
        names = set(step.needs if isinstance(step, ModelStep) else step.reads)
        for earlier in reversed(self.order):
            if any(self.outputs[name][0] == earlier.name for name in names & self.outputs.keys()):
                names.update(earlier.needs if isinstance(earlier, ModelStep) else earlier.reads)
        return sorted(names - self.outputs.keys())


def refuse_step_flags(given: Mapping[str, object]) -> None:
    for name in STEP_FLAGS:
        if given.get(name) is not None:
            raise BadInput(f"--{name.replace('_', '-')} does not go with --pipeline. Set it in each step of the file.")


def read(path: str | os.PathLike[str]) -> Pipeline:
    source = Source(path)
    tables = source.document.get("steps")
    if unknown := [key for key in source.document if key != "steps"]:
        raise BadInput(f"{source.place(unknown[0])}: the key {unknown[0][:80]!r} is unknown. Begin with [steps.NAME].")
    if not (isinstance(tables, dict) and 0 < len(tables) <= MOST_STEPS):
        raise BadInput(f"{source.place('steps')}: a pipeline has 1 to {MOST_STEPS} steps, each under [steps.NAME].")
    found: dict[str, Step] = {}
    for name, table in tables.items():
        if not (_NAME.fullmatch(name) and isinstance(table, dict)) or folded(name) in map(folded, found):
            raise BadInput(
                f"{source.place('steps', name)}: {name[:80]!r} is no step. Begin one with [steps.NAME], where the name "
                "is a letter and up to 39 more letters, digits, - or _, and differs from the others by more than case."
            )
        found[name] = _step(source, name, _checked(source, name, table))
    if not any(isinstance(step, ModelStep) for step in found.values()):
        raise BadInput(f"{source.place('steps')}: no step has a model.")
    outputs = {f"{name}.{each.name}": (name, at) for name in found for at, each in enumerate(found[name].fields)}
    for step in found.values():
        _link(source, step, found, outputs)
    order = _in_order(source, found, outputs)
    for step in order:
        _check_types(source, step, {name: found[owner].fields[at].kind for name, (owner, at) in outputs.items()})
    columns = dict.fromkeys(name for step in found.values() for name in step.reads if name not in outputs)
    for name, table in tables.items():
        _check_system(source, name, table.get("system", ""), [*outputs, *columns])
    return Pipeline(source, found, order, outputs, list(columns))


def _place(source: Source, step: str, key: str = "", near: str = "") -> str:
    return f"{source.place('steps', step, key, near=near)}, step {step!r}"


@contextlib.contextmanager
def located(source: Source, step: str, key: str = "", near: str = "") -> Iterator[None]:
    """Gives an error its place, and names a command's flag as the key that stands for it here."""
    try:
        yield
    except BadInput as error:
        cause = re.sub(r"(?<!\S)--(prompt|system|chat|schema)\b", r"`\1`", str(error))
        raise BadInput(f"{_place(source, step, key, near)}: {cause}") from None


def _checked(source: Source, name: str, table: dict[str, Any]) -> _Keys:
    with located(source, name, "kind"):
        if not isinstance(kind := table.get("kind"), str) or kind not in _KINDS:
            lack = "It has no `kind`" if kind is None else f"The kind {str(kind)[:80]!r} is unknown"
            raise BadInput(f"{lack}. {hint(str(kind), _KINDS)}")
    known = {each.name: each for each in msgspec.structs.fields(_KINDS[kind])}
    for key, value in table.items():
        with located(source, name, key):
            if key not in known:
                raise BadInput(f"A {kind} step has no key {key[:80]!r}. {hint(key, known)}")
            try:
                msgspec.convert(value, known[key].type)
            except msgspec.ValidationError as error:
                raise BadInput(f"`{key}` is wrong: {str(error).replace(' | null', '')[:200]}.") from None
    with located(source, name):
        if missing := [key for key, each in known.items() if each.required and key not in table]:
            raise BadInput(f"A {kind} step needs `{missing[0]}`.")
    return msgspec.convert(table, _KINDS[kind])


def _step(source: Source, name: str, keys: _Keys) -> Step:
    when = []
    for text in [keys.when] if isinstance(keys.when, str) else keys.when:
        with located(source, name, "when", text):
            when.append(Condition(text))
    reads = {each: "when" for condition in when for each in condition.names}
    if isinstance(keys, _First):
        reads |= dict.fromkeys(keys.of, "of")
        fields = [NewColumn("output", "text"), NewColumn("source", "text")]
        return First(name=name, kind=keys.kind, when=when, reads=reads, fields=fields, of=keys.of)
    assert isinstance(keys, _ModelKeys)
    with located(source, name, "prompt"):
        template = Prose(keys.prompt)
    listed = {getattr(keys, key, None): key for key in ("choices_column", "documents_column")}
    needs = dict.fromkeys(template.columns, "prompt") | {each: key for each, key in listed.items() if each is not None}
    shared = {"name": name, "kind": keys.kind, "when": when, "model": keys.model, "reads": reads | needs}
    shared |= {"needs": list(needs), "extra": {"truncate": True} if keys.truncate else {}}
    if isinstance(keys, _Retrieve):
        return _retrieve(source, name, keys, template, shared)
    with located(source, name):
        return _model_step(source, keys, template, shared)


def _model_step(source: Source, keys: _ModelKeys, template: Template, shared: dict[str, Any]) -> Step:
    settings: dict[str, Any] = {"model_name": keys.model, "template": template}
    match keys:
        case _Generate():
            is_path = isinstance(keys.schema, str) and not keys.schema.lstrip().startswith("{")
            settings["schema"] = source.path.parent / str(keys.schema) if is_path else keys.schema
            asking = generating(
                system=keys.system, max_tokens=keys.max_tokens, temperature=keys.temperature, **settings
            )
            fields = list(asking.added[:-1])
            if keys.confidence:
                if CONFIDENCE.name in (folded(each.name) for each in fields):
                    raise BadInput("The schema's field 'confidence' clashes with `confidence = true`. Rename it.")
                shared["extra"]["logprobs"] = True
                fields.append(CONFIDENCE)
            sampled = keys.temperature > 0
            return steps.Generate(job_kind="chat", shape=asking, fields=fields, is_sampled=sampled, **shared)
        case _Score():
            if (keys.choices is None) == (keys.choices_column is None):
                raise BadInput("A score step needs either `choices` or `choices_column`.")
            settings |= {"choices": keys.choices, "choices_column": keys.choices_column or "", "chat": keys.chat}
            settings |= {"system": keys.system, "normalize_by": keys.normalize_by}
            scoring = ScoreTable(probabilities=True, best_text=True, **settings)
            return steps.Score(job_kind="score", shape=scoring, fields=[*scoring.added[:-1], CONFIDENCE], **shared)
        case _Rerank():
            ranking = RerankTable(documents_column=keys.documents_column, **settings)
            shared |= {"documents": keys.documents_column, "top": keys.top}
            return Rerank(job_kind="rerank", shape=ranking, fields=RANKED, **shared)
    assert isinstance(keys, _Embed)
    embedding = EmbedTable(dimensions=keys.dimensions, **settings)
    return ModelStep(job_kind="embed", shape=embedding, fields=embedding.added[:-1], **shared)


def _retrieve(source: Source, name: str, keys: _Retrieve, template: Template, shared: dict[str, Any]) -> Step:
    with located(source, name, "document"):
        document = Template(keys.document)
    with located(source, name, "corpus"):
        from jetfarm.ingest.pipeline.corpus import Corpus

        if "\0" in keys.corpus or not (path := source.path.parent / os.path.expanduser(keys.corpus)).is_file():
            raise BadInput(f"The corpus {keys.corpus!r} is no file. Its path counts from the pipeline's own folder.")
        corpus = Corpus(path, keys.model, document, keys.id_column)
        shape = EmbedTable(model_name=keys.model, template=template, dimensions=corpus.record.dimensions)
    return steps.Retrieve(job_kind="embed", shape=shape, fields=RANKED, corpus=corpus, top=keys.top, **shared)


def _link(source: Source, step: Step, found: Mapping[str, Step], outputs: Mapping[str, tuple[str, int]]) -> None:
    for name, key in step.reads.items():
        owner, dot, field = name.partition(".")
        if dot and owner in found and name not in outputs:
            way_out = hint(field, [each.name for each in found[owner].fields])
            if field == CONFIDENCE.name and found[owner].kind == "generate":
                way_out = "Give it `confidence = true`."
            with located(source, step.name, key, name):
                raise BadInput(f"The step {owner!r} has no output {field[:80]!r}. {way_out}")
    step.after = frozenset(outputs[name][0] for name in step.reads if name in outputs)
    if isinstance(step, Rerank) and step.documents in outputs and found[outputs[step.documents][0]].fields is RANKED:
        step.ids = f"{outputs[step.documents][0]}.ids"
        step.reads = {**step.reads, step.ids: "documents_column"}


def _in_order(source: Source, found: Mapping[str, Step], outputs: Mapping[str, tuple[str, int]]) -> list[Step]:
    sorter = graphlib.TopologicalSorter({name: sorted(step.after) for name, step in found.items()})
    try:
        return [found[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
    reads = found[cycle[0]].reads
    name = next(name for name in reads if name in outputs and outputs[name][0] == cycle[1])
    raise BadInput(
        f"{_place(source, cycle[0], reads[name], name)}: The steps make a cycle, in which each needs the next: "
        f"{' -> '.join(cycle)}."
    )


def _check_system(source: Source, step: str, system: str, names: Sequence[str]) -> None:
    """A model would get the braces, and answer without the text that they were meant to bring."""
    for name in names:
        if f"{{{name}}}" in system:
            with located(source, step, "system", name):
                raise BadInput(f"`system` is the same text for every row. Put {{{name}}} in `prompt`.")


def _check_types(source: Source, step: Step, kinds: Mapping[str, Kind]) -> None:
    """The input's columns count as text, which may spell a number or a list."""
    for name in (name for condition in step.when for name in condition.names):
        if kinds.get(name) in ("texts", "floats", "vector"):
            with located(source, step.name, "when", name):
                raise BadInput(f"{name!r} is a list, and a condition compares single values.")
    for name, key in step.reads.items():
        if key.endswith("_column") and kinds.get(name, "text") not in ("texts", "text", "json"):
            with located(source, step.name, key):
                raise BadInput(f"{name!r} is no list of texts.")
    if isinstance(step, First):
        held = {kinds.get(name, "text") for name in step.of}
        if len(held) > 1:
            with located(source, step.name, "of"):
                raise BadInput(f"One column cannot hold both {' and '.join(sorted(held)[:2])}. Name one type.")
        step.fields = [NewColumn("output", held.pop()), *step.fields[1:]]
