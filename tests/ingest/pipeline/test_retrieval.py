import numpy as np
import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.provenance import record_path
from tests.ingest.bulk.test_resume import change_edition
from tests.ingest.pipeline.piped import step
from tests.rig import MODEL
from tests.scripted import vector_of

TEXTS = [f"{number} {'=' * (number % 7)}" for number in range(40)]
QUERIES = ["one", "another", "a third"]


def finding(**keys):
    return step("found", "retrieve", **{"corpus": "corpus.jsonl", "document": "<{text}>", "top": 5} | keys)


async def test_the_nearest_rows_are_found_exactly_in_a_corpus_of_any_format(rig, piped, monkeypatch):
    monkeypatch.setattr("jetfarm.ingest.pipeline.corpus.BLOCK_ROWS", 13)
    farm = await rig.start()
    piped.write(QUERIES)
    vectors = np.array([vector_of(text, 3) for text in TEXTS])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for extension in ("jsonl", "json", "csv", "tsv", "parquet", "xlsx"):
        await piped.embed(farm, ["", *TEXTS], f"corpus.{extension}", dimensions=3, prefix="my ")  # the first row fails
        piped.steps(finding(corpus=f"corpus.{extension}"))
        await piped(farm)
        for row in piped.read():
            query = np.array(vector_of(row["text"], 3))
            cosines = vectors @ query / np.linalg.norm(query)
            nearest = np.argsort(-cosines)[:5]
            assert row["found.documents"] == [f"<{TEXTS[index]}>" for index in nearest]
            assert row["found.ids"] == [str(index + 1) for index in nearest]
            assert row["found.scores"] == pytest.approx(cosines[nearest], abs=1e-5)


async def test_what_is_retrieved_is_reranked_and_stands_in_a_prompt(rig, piped):
    farm = await rig.start()
    await rig.add_worker("ranker")
    await piped.embed(farm, ["x", "a b", "a b c d", "y"])
    [engine] = rig.engines
    engine.requests.clear()
    piped.write(["a b c d"])
    piped.steps(
        step("vector", "embed"),
        finding(document="{text} .", id_column="text", top=100),
        step("best", "rerank", model="ranker", documents_column="found.documents", top=2),
        step("answer", prompt="{best.documents} | {text}", when="{best.top_score} > 0.9"),
    )
    for _ in range(2):
        tally, [row] = await piped(farm), piped.read()
        assert (row["best.ids"], row["best.scores"], row["vector.embedding"]) == (
            ["a b c d", "a b"],
            [1, 0.5],
            vector_of("a b c d"),
        )
        assert [each.done for each in tally.steps] == [1] * 4
    embedding, answering = engine.requests  # the first two steps ask the same, and share a job
    assert (embedding.body.input, answering.body.messages[0].text) == ("a b c d", "a b c d .\n\na b . | a b c d")


async def test_a_corpus_that_does_not_fit_is_refused_before_any_job(rig, piped):
    farm = await rig.start()
    corpus, [engine] = await piped.embed(farm, TEXTS[:3]), rig.engines
    piped.write(QUERIES)

    async def refused(message, **keys):
        piped.steps(finding(**keys))
        with pytest.raises(BadInput, match=rf"steps.toml, line {message}"):
            await piped(farm)

    await refused(f"5, step 'found': .*was embedded by {MODEL}, and the step's model is other", model="other")
    await refused("5, .*is no file", corpus="absent.csv")
    await refused("6, .*no row has the column 'txet'. Did you mean 'text'", document="{txet}")
    await refused("8, .*no row has the column 'key'", id_column="key")
    await change_edition(rig, engine, "other weights")
    await refused("5, .*was not embedded by .* as the farm has it now")
    corpus.write_bytes(corpus.read_bytes() * 2)
    await refused("5, .*has changed since it was embedded")
    record_path(corpus).write_text("{")
    await refused("5, .*is damaged")
    record_path(corpus).unlink()
    await refused("5, .*Nothing says which model")
    assert len(engine.requests) == 3
