"""A run over a file, as the commands make it, but in the test's own event loop."""

import asyncio
import contextlib
import json

from jetfarm.ingest.bulk.journal import open_journal
from jetfarm.ingest.bulk.run import BulkRun, Options
from jetfarm.ingest.bulk.shapes import GenerateTable
from jetfarm.ingest.bulk.target import Target, journal_path
from jetfarm.ingest.bulk.template import Template
from jetfarm.ingest.tables.opening import open_output, open_table
from jetfarm.ingest.tables.rows import ReadOptions, WriteOptions
from tests.rig import MODEL
from tests.scripted import ScriptedEngine


def asking(prompt="{text}", model=MODEL, **settings):
    return GenerateTable(model_name=model, template=Template(prompt), **{"max_tokens": 2, **settings})


def batch_line(custom_id, url="/v1/completions", **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": MODEL, "prompt": "x", **body}}
    return json.dumps(line) + "\n"


class Files:
    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.run = None

    def write(self, texts):
        self.source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def read(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    async def __call__(self, farm, shape=None, **options):
        """Returns the tally."""
        shape = shape or asking()
        with open_table(str(self.source), ReadOptions()) as table, open_journal(journal_path(self.output)) as journal:
            target = Target(self.output, journal, "the test", overwrite=False)
            output = open_output(self.output, shape.repeated(table), shape.added, WriteOptions())
            run = self.run = BulkRun(table, shape, journal, Options(**options))
            run.survey(output.note)
            if await run.through(farm, "in"):
                with target.writing() as file, output.writing(file) as write:
                    for row, values in run.rows():
                        write(row, values)
            return run.tally

    @contextlib.asynccontextmanager
    async def killed(self, farm, shape=None, **options):
        """A try that ends with the block, and as under SIGKILL cancels nothing."""

        async def nothing(*_, **__):
            pass

        farm.cancel = nothing
        running = asyncio.create_task(self(farm, shape, **options))
        try:
            yield
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running
            del farm.cancel


class Gated(ScriptedEngine):
    """It holds back every prompt that begins with `slow`, until it is opened."""

    def __init__(self, **options):
        super().__init__(**options)
        self.keep, self.held, self._is_open = True, [], False

    def _schedule(self, request):
        if self._is_open or not request.body.messages[-1].text.startswith("slow"):
            super()._schedule(request)
        else:
            self.held.append(request)

    def open(self):
        self._is_open = True
        for request in self.held:
            self._schedule(request)


def prompts(engine):
    return [request.body.messages[-1].text for request in engine.requests]
