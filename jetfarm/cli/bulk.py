"""What `run`, `score` and `embed` do: check the files, find a farm, see the run through, and write the output."""

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from jetfarm.cli import loop, summary
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.farms import farm_for, is_standing, require_standing
from jetfarm.cli.place import Place
from jetfarm.cli.progress import Display
from jetfarm.cli.run_flags import RunFlags
from jetfarm.cli.waiting import Waiting
from jetfarm.errors import BadInput, RunStopped
from jetfarm.ingest.bulk import provenance
from jetfarm.ingest.bulk.attempt import Attempt, Options
from jetfarm.ingest.bulk.journal import Journal, open_journal
from jetfarm.ingest.bulk.line import ask_about
from jetfarm.ingest.bulk.run import BulkRun
from jetfarm.ingest.bulk.shapes import EmbedTable, Shape
from jetfarm.ingest.bulk.target import Target, check_writable, journal_path
from jetfarm.ingest.bulk.template import Template
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.opening import open_output, open_table, output_format
from jetfarm.ingest.tables.rows import Output, ReadOptions, Table, WriteOptions
from jetfarm.protocol.about import About
from jetfarm.protocol.money import nanos_of
from jetfarm.tasks import Tasks

SOME_ROWS_FAILED = 3


def template_of(files: RunFlags) -> Template:
    return Template("{prompt}" if files.prompt is None else files.prompt)


class _NoPandas:
    """Where it finds pandas, pyarrow imports it to see whether a list is pandas': half a second, and 50 MB."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


@dataclass
class Command:
    verb: str
    files: RunFlags
    place: Place
    tenant: str
    flags: EngineFlags
    labels: Labels | None = None

    def __post_init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, emoji=False)
        self._began_s = time.monotonic()

    def carry_out(self, wanted: Sequence[str], shape_for: Callable[[Table], Shape]) -> int:
        """Returns the exit status. `wanted` are the columns that it reads."""
        return self._carry_out(wanted, lambda table, *rest: BulkRun(table, shape_for(table), *rest))

    def follow(self, path: Path) -> int:
        """As `carry_out`, for the pipeline in that file."""
        from jetfarm.ingest.pipeline import reading
        from jetfarm.ingest.pipeline.run import PipelineRun

        if self.files.detach:
            raise BadInput("--detach does not go with --pipeline: it is the command that takes rows from step to step.")
        if self.files.dry_run:
            raise BadInput("--dry-run does not go with --pipeline, whose prompts depend on answers. Try --limit 5.")
        pipeline, prefix = reading.read(path), self.files.output_prefix
        for read in (path, *pipeline.corpora):
            if any(_is_same(read, each) for each in (self.files.output, self.files.summary) if each):
                raise BadInput(f"The pipeline reads {read}. Name another file for the output or the summary.")
        return self._carry_out(
            pipeline.columns, lambda table, journal, options: PipelineRun(table, pipeline, journal, options, prefix)
        )

    def _carry_out(self, wanted: Sequence[str], begin: Callable[[Table, Journal, Options], Attempt]) -> int:
        sys.meta_path.insert(0, _NoPandas())
        files, options, written = self.files, self._options(), self._checked_paths()
        reading = ReadOptions(
            input_format=files.input_format,
            encoding=files.encoding,
            delimiter=files.delimiter,
            header_row=files.header_row,
            sheet=files.sheet,
            wanted=tuple(wanted),
        )
        journal = journal_path(files.output) if files.output else None
        with contextlib.ExitStack() as stack:
            table = stack.enter_context(open_table(files.source, reading, exclude=written))
            if any(_is_same(read, path) for read in table.paths for path in written):
                raise BadInput("The input, the output and the summary must be different files.")
            opened = stack.enter_context(open_journal(None if files.dry_run and not _exists(journal) else journal))
            run = begin(table, opened, options)
            guard = WriteOptions(formula_guard=not files.no_formula_guard)
            output = open_output(files.output, run.repeated, run.added, guard) if files.output else None
            if files.dry_run or not (files.output and output):
                assert isinstance(run, BulkRun)
                return loop.run(self._dry_run(run, output))
            target = Target(files.output, opened, self._origin(table, files.output), overwrite=files.overwrite)
            return loop.run(self._run(run, output, target, Path(table.name).stem))

    def _options(self) -> Options:
        files = self.files
        if files.detach and not files.dry_run:
            require_standing(self.place)
        if files.restart and files.retry_failed:
            raise BadInput("--restart runs every row again, and --retry-failed only some. Pass one of them.")
        return Options(
            truncate=files.truncate,
            local_only=files.local_only,
            limit=files.limit,
            max_cost_nanos=None if files.max_cost is None else nanos_of(files.max_cost, "--max-cost"),
            retry_failed=files.retry_failed,
            restart=files.restart,
            keep_going=files.keep_going,
            detach=files.detach,
            labels=self.labels,
        )

    def _checked_paths(self) -> list[Path]:
        output, summary_path = self.files.output, self.files.summary
        if output is None and not self.files.dry_run:
            raise BadInput("Name the output with -o.")
        if output:
            output_format(output)
            check_writable(output)
        if summary_path and not summary_path.is_char_device() and not summary_path.is_fifo():
            check_writable(summary_path)
            if not (self.files.overwrite or summary.may_replace(summary_path)):
                raise BadInput(f"{summary_path} exists, and is no summary. Name another, or pass --overwrite.")
        if output and summary_path and any(_is_same(summary_path, each) for each in (output, journal_path(output))):
            raise BadInput("The input, the output and the summary must be different files.")
        return [path for path in (output, summary_path) if path]

    def _origin(self, table: Table, output: Path) -> str:
        """The same from any folder, and after both files have moved together."""
        source = self.files.source
        if source == "-" or source.startswith(("/dev/", "/proc/")):
            first = next(table.rows(), None)  # a pipe has no name to know it by
            source = repr({name: cells.as_json(cell) for name, cell in first.cells.items()} if first else None)
        elif "://" in source:
            source = source.partition("?")[0]  # a signed URL is new each time
        else:
            source = os.path.relpath(os.path.realpath(source), os.path.realpath(output.parent))
        return f"{self.verb} {source} {self.files.sheet}"

    async def _run(self, run: Attempt, output: Output, target: Target, stem: str) -> int:
        def write() -> None:
            with target.writing() as file, output.writing(file) as write_row:
                for row, values in run.rows():
                    write_row(row, values)
            if self.files.output and isinstance(run, BulkRun) and isinstance(run.shape, EmbedTable):
                provenance.write(self.files.output, run.shape, run.editions())

        async with contextlib.AsyncExitStack() as stack:
            display = stack.enter_context(Display(self._console, run))
            tasks = await stack.enter_async_context(Tasks())
            tasks.spawn(display.keep_showing())
            await run.aside(lambda: run.survey(output.note))
            if run.has_jobs and not await self._through_a_farm(run, stack, stem):
                display.close()
                print(run.tally.run)
                self._sum_up(run, "detached", [*summary.detached(run.tally), *self._one_off()])
                return 0
            await run.aside(write)
            display.close()
            self._sum_up(run, "done", summary.closing(run.tally, self.files.output, time.monotonic() - self._began_s))
        return SOME_ROWS_FAILED if run.tally.failed else 0

    async def _through_a_farm(self, run: Attempt, stack: contextlib.AsyncExitStack, stem: str) -> bool:
        """The farm stays until `stack` closes, so that the output does not wait for it to stop."""
        was_standing = is_standing(self.place)
        finding = farm_for(self.place, self.tenant, run.models, self.flags, local_only=self.files.local_only)
        farm = await stack.enter_async_context(finding)
        waiting = Waiting(farm, run.models, self._console.print)
        await waiting.ask()
        # The clock runs from when a worker is ready, which on a standing farm may be before the input was read.
        was_ready = was_standing and waiting.moving_since_s is not None
        try:
            async with Tasks() as tasks:
                tasks.spawn(waiting.keep_asking())
                try:
                    return await run.through(farm, stem)
                finally:
                    self._began_s = self._began_s if was_ready else waiting.moving_since_s or time.monotonic()
        except RunStopped:
            self._sum_up(run, "stopped", [*summary.steps(run.tally), summary.spent(run.tally), *self._one_off()])
            raise

    def _one_off(self) -> list[str]:
        flag = "--restart" if self.files.restart else "--retry-failed" if self.files.retry_failed else None
        return [f"Leave out {flag} next time, or it takes effect again."] if flag else []

    def _sum_up(self, run: Attempt, status: summary.Status, lines: Sequence[str]) -> None:
        self._write_summary(summary.fields(run.tally, status, time.monotonic() - self._began_s))
        for line in lines:
            self._console.print(line)

    def _write_summary(self, fields: Mapping[str, object]) -> None:
        if self.files.summary:
            self.files.summary.write_text(json.dumps(fields, indent=2) + "\n")

    async def _dry_run(self, run: BulkRun, output: Output | None) -> int:
        from jetfarm.cli import dry_run

        with Display(self._console, run) as display:
            async with Tasks() as tasks:
                tasks.spawn(display.keep_showing())
                await run.aside(lambda: run.survey(output.note) if output else run.survey())
        abouts: Mapping[str, About] = {}
        if run.models and is_standing(self.place):
            async with self.place.farm(self.tenant) as farm:
                abouts = await ask_about(farm, run.models)
        run.check_kinds(abouts)
        config = self.place.settings()
        models = {name: dry_run.facts_of(name, config, self.flags, abouts.get(name)) for name in run.models}
        found = await run.aside(lambda: dry_run.estimate(run.preview(self.tenant, abouts), models))
        self._write_summary(dataclasses.asdict(found))
        print("\n".join(dry_run.describe(found)))
        return 0


def _exists(path: Path | None) -> bool:
    return path is not None and path.exists()


def _is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
