"""A pipeline over a file, as the command runs it, but in the test's own event loop."""

import json

from jetfarm.ingest.bulk import provenance
from jetfarm.ingest.bulk.attempt import Options
from jetfarm.ingest.bulk.journal import open_journal
from jetfarm.ingest.bulk.shapes import EmbedTable
from jetfarm.ingest.bulk.target import journal_path
from jetfarm.ingest.bulk.template import Template
from jetfarm.ingest.pipeline import reading
from jetfarm.ingest.pipeline.run import PipelineRun
from jetfarm.ingest.tables.opening import open_output, open_table
from jetfarm.ingest.tables.rows import ReadOptions, WriteOptions
from tests.ingest.bulk.runs import Files
from tests.rig import MODEL


def step(name, kind="generate", **keys):
    usual = {} if kind == "first" else {"model": MODEL, "prompt": "{text}"}
    keys = {"kind": kind} | usual | ({"max_tokens": 2} if kind == "generate" else {}) | keys
    return f"[steps.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


class Piped(Files):
    def __init__(self, folder):
        super().__init__(folder)
        self.folder, self.path = folder, folder / "steps.toml"

    def steps(self, *steps):
        self.path.write_text("\n".join(steps))

    def rows(self, rows):
        self.source.write_text("".join(json.dumps(row) + "\n" for row in rows))

    async def __call__(self, farm, _=None, **options):
        """With no farm, it only gets as far as the checks that need none."""
        pipeline = reading.read(self.path)
        with open_table(str(self.source), ReadOptions()) as table, open_journal(journal_path(self.output)) as journal:
            run = self.run = PipelineRun(table, pipeline, journal, Options(**options))
            output = open_output(self.output, table, run.added, WriteOptions())
            await run.aside(lambda: run.survey(output.note))
            await run.through(farm, "in")
            with self.output.open("wb") as file, output.writing(file) as write:
                for row, values in run.rows():
                    write(row, values)
            return run.tally

    async def embed(self, farm, texts, name="corpus.jsonl", **settings):
        files, shape = Files(self.folder), EmbedTable(model_name=MODEL, template=Template("{text}"), **settings)
        files.source, files.output = self.folder / "texts.jsonl", self.folder / name
        files.write(texts)
        await files(farm, shape)
        provenance.write(files.output, shape, {MODEL: [""]})
        return files.output
