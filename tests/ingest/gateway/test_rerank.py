import pytest

from jetfarm.dispatcher.measure import measure
from jetfarm.errors import InvalidJob
from jetfarm.ingest.gateway import rates, refusals
from jetfarm.ingest.openai_requests import BadRequest, translate
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import RerankBody
from jetfarm.protocol.results import Error
from tests.rig import MODEL
from tests.servers import until

DOCUMENTS = ["a cat", "red fox", "a fox", "red hen"]
ASK = {"model": MODEL, "query": "red fox", "documents": DOCUMENTS}


async def post(gateway, headers=None, **changes):
    async with gateway.http.post("/v1/rerank", json=ASK | changes, headers=headers) as response:
        response.body = await response.json()
    return response


def order(body):
    return [each["index"] for each in body["results"]]


async def test_results_come_best_first_and_are_billed_as_prompt_tokens(rig, gateway):
    response = await post(gateway)
    scores = [(1, 1), (2, 0.5), (3, 0.5), (0, 0)]
    assert response.body == {
        "id": response.headers["x-request-id"],
        "model": MODEL,
        "results": [{"index": index, "relevance_score": score} for index, score in scores],
        "usage": {"prompt_tokens": 4, "total_tokens": 4},
    }
    [bill] = await rig.settled()
    assert (bill.kind, bill.prompt_tokens, bill.completion_tokens) == ("rerank", 4, 0)

    objects = [{"text": each} for each in DOCUMENTS]
    best = await post(gateway, documents=objects, top_n=2, return_documents=True, rank_fields=["text"])
    assert [each["document"] for each in best.body["results"]] == objects[1:3]
    for top_n in (0, None, 10**30):
        assert order((await post(gateway, top_n=top_n)).body) == [1, 2, 3, 0]


async def test_a_bad_request_names_its_field(rig, gateways):
    await rig.start(workers=0)
    await rig.add_worker(context_tokens=5)
    gateway = await gateways()
    for changes, param in (
        ({"query": ""}, "query"),
        ({"query": None}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": "text"}, "documents"),
        ({"documents": ["a"] * (limits.RERANK_DOCUMENTS + 1)}, "documents"),
        ({"documents": ["a"] * 6}, "documents"),  # too long for the model
        ({"documents": ["a", 7]}, "documents[1]"),
        ({"documents": [{"text": "a", "title": "b"}]}, "documents[0].title"),
        ({"top_n": -1}, "top_n"),
        ({"top_n": True}, "top_n"),
        ({"return_documents": True, "background": True}, "return_documents"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"stream": True}, "stream"),
    ):
        response = await post(gateway, **changes)
        assert (response.status, response.body["error"]["param"]) == (400, param)


@pytest.mark.parametrize("name", ["max_chunks_per_doc", "max_tokens_per_doc", "truncate_prompt_tokens", "truncation"])
def test_another_servers_way_to_cut_points_to_ours(name):
    with pytest.raises(BadRequest, match=f"Unsupported parameter `{name}`.*`truncate`") as refused:
        translate("rerank", ASK | {name: 1})
    assert refused.value.param == name


def test_a_query_that_is_too_long_by_itself_is_the_field_at_fault():
    error = Error("context_length_exceeded", "The query alone is 603 tokens, but the model takes 512.")
    assert refusals.of_job(error, "rerank").param == "query"


async def test_a_model_that_does_not_rerank_is_refused_at_once(rig, gateways):
    await rig.start(workers=0)
    await rig.add_worker("embedder", kinds=("embed",))
    response = await post(await gateways(), model="embedder")
    assert (response.status, response.body["error"]["code"]) == (400, "unsupported_model")


async def test_a_background_rerank_is_fetched_later_and_has_no_stream(gateway):
    started = await post(gateway, background=True, top_n=1)

    async def answer():
        return (await (await gateway.http.get(started.headers["location"])).json())["response"]

    assert (started.status, order(await until(answer))) == (202, [1])
    assert (await gateway.http.get(started.headers["location"] + "/events")).status == 400


async def test_an_idempotency_key_bills_once_and_knows_the_listing(rig, gateway):
    key = {"idempotency-key": "once"}
    first, again = [await post(gateway, key, top_n=2, return_documents=True) for _ in range(2)]
    assert (again.body, again.headers["idempotent-replayed"]) == (first.body, "true")
    assert (await post(gateway, key, top_n=3, return_documents=True)).status == 409
    assert len(await rig.settled()) == 1


async def test_the_cache_keeps_all_scores_whatever_was_listed(rig, gateways):
    await rig.start(tenants={"default": {"cache_s": 600}})
    gateway = await gateways()
    responses = [await post(gateway, top_n=1), await post(gateway), await post(gateway, query="cat", top_n=1)]
    found = [(each.headers["x-jetfarm-cache"], order(each.body)) for each in responses]
    assert found == [("miss", [1]), ("hit", [1, 2, 3, 0]), ("miss", [0])]


async def test_the_sdk_gives_scores_in_the_documents_order(rig):
    farm = await rig.start()
    result = await (await farm.submit(**ASK, stream=True)).result()
    assert (result.kind, result.scores, result.score_tokens) == ("rerank", [0, 1, 0.5, 0.5], None)
    for changes, cause in (({"documents": None}, "`documents`"), ({"prompt": "Hi"}, "either"), ({"top_n": 1}, "top_n")):
        with pytest.raises(InvalidJob, match=cause):
            await farm.submit(**ASK | changes)


def test_the_query_weighs_once_for_each_document_but_needs_the_context_of_one_pair():
    body = RerankBody(query="word" * 100, documents=["word"] * 50)
    size = measure("t", body)
    assert (size.prompt_tokens, rates.estimate(body)[0]) == pytest.approx((50 * 101, 50 * 101), rel=0.05)
    assert (size.context_tokens < 101, size.answer_tokens, size.slots) == (True, 0, 1)
