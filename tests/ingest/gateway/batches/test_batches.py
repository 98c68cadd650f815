"""/v1/batches, through the official client."""

import asyncio
import base64
import json
import signal
import time
from array import array

import openai
import pytest
from openai.types import Batch, Completion
from openai.types.chat import ChatCompletion

from jetfarm.broker import jetstream, overview, results, shelf
from jetfarm.ingest.gateway.batches import exchange, lines
from jetfarm.ingest.gateway.batches.roster import Roster
from jetfarm.ingest.gateway.callers import Caller
from jetfarm.protocol import limits
from tests.deployment import Deployment
from tests.rig import MODEL, PRICES, slow
from tests.scripted import vector_of
from tests.servers import until

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
QUICK = {"gateway": {"batch_lease_s": 1}}
ENDLESS = {"max_tokens": 100_000, "metadata": slow()}


def row(name, url=CHAT, **body):
    asked = {"messages": [{"role": "user", "content": f"Row {name}"}], "max_tokens": 3} if url == CHAT else {}
    return {"custom_id": str(name), "method": "POST", "url": url, "body": {"model": MODEL} | asked | body}


async def submit(client, rows, endpoint=CHAT, completion_window="24h", **more):
    data = b"\n".join(each if isinstance(each, bytes) else json.dumps(each).encode() for each in rows)
    file = await client.files.create(file=("in.jsonl", data), purpose="batch")
    return await client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **more
    )


async def once(client, batch, reached):
    async def found():
        now = Batch.model_validate((await client.batches.retrieve(batch.id)).to_dict())
        return now if reached(now) else None

    return await until(found)


async def ended(client, batch):
    """The batch, and the lines of its two files by `custom_id`, which must match its counts."""
    batch = await once(client, batch, lambda now: now.status in ("completed", "failed", "cancelled", "expired"))
    files, counts = [], batch.request_counts
    for id, count in ((batch.output_file_id, counts.completed), (batch.error_file_id, counts.failed)):
        found = (await client.files.content(id)).content.splitlines() if id else []
        files.append({line["custom_id"]: line for line in map(json.loads, found)})
        assert len(found) == len(files[-1]) == count
    assert len(files[0] | files[1]) == counts.total == counts.completed + counts.failed
    return batch, *files


def codes(errors):
    return {name: line["error"]["code"] for name, line in errors.items()}


def check_usage(batch, bills):
    assert batch.usage.input_tokens == sum(bill.prompt_tokens for bill in bills)
    assert batch.usage.output_tokens == sum(bill.completion_tokens for bill in bills)
    assert batch.usage.input_tokens_details.cached_tokens == sum(bill.cached_tokens for bill in bills)


async def test_good_rows_are_answered_at_the_bulk_price_and_a_bad_row_costs_only_itself(rig, runners):
    await rig.start(models={MODEL: PRICES | {"bulk_discount": 0.5}, "secret": {}})
    gateway = await runners()
    gateway.services.door.callers["default"] = Caller(models=frozenset({MODEL, "typo"}))
    client, long = gateway.openai, [{"role": "user", "content": "x" * 2 * limits.INLINE_BYTES}]
    good = [row("plain"), row("two\0é\n", n=2), row("long", messages=long, metadata={"width": "200000"})]
    bad = {
        "invalid_value": {"temperature": -1},
        "unsupported_parameter": {"stream": True},
        "engine_error": {"metadata": {"fault": "error"}},
        "model_not_allowed": {"model": "secret"},
        "model_not_found": {"model": "typo"},
    }
    rows = [b"\xef\xbb\xbf" + json.dumps(good[0]).encode() + b"\r", b" ", *(row(code, **bad[code]) for code in bad)]
    week = {"anchor": "created_at", "seconds": 604_800}
    made = await submit(client, [*rows, *good[1:], b""], metadata={"night": "1\0"}, output_expires_after=week)
    assert (made.status, made.expires_at) == ("validating", made.created_at + 86_400)
    batch, output, errors = await ended(client, made)

    assert (batch.status, batch.model, batch.metadata, batch.errors) == ("completed", MODEL, {"night": "1\0"}, None)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    answers = [ChatCompletion.model_validate(output[each["custom_id"]]["response"]["body"]) for each in good]
    assert [len(answer.choices) for answer in answers] == [1, 2, 1]
    assert len(answers[2].choices[0].message.content) == 600_000
    assert codes(errors) == {code: code for code in bad}
    assert [errors[code]["response"]["status_code"] for code in bad] == [400, 400, 502, 403, 404]
    assert errors["invalid_value"]["response"]["body"]["error"]["param"] == "temperature"
    file = await client.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at) == ("batch_output", file.created_at + 604_800)

    bills = await rig.settled()
    assert [(bill.run, bill.priority) for bill in bills] == [(batch.id, "bulk")] * 4
    assert {bill.output_price for bill in bills if bill.status == "ok"} == {3 * 10**9}
    check_usage(batch, bills)
    assert await asyncio.gather(*(client.batches.retrieve(batch.id) for _ in range(3))) == [batch] * 3
    assert await rig.settled() == bills
    with pytest.raises(openai.ConflictError, match="completed"):
        await client.batches.cancel(batch.id)

    other = gateway.client("other")
    assert (await other.batches.list()).data == []
    for ask in (
        other.batches.retrieve(batch.id),
        other.batches.cancel(batch.id),
        other.files.content(batch.output_file_id),
        other.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"),
    ):
        with pytest.raises(openai.NotFoundError):
            await ask


async def test_a_rerank_row_gets_its_best_documents_back(rig, runners):
    await rig.start()
    client = (await runners()).openai
    asked = row("best", "/v1/rerank", query="fox", documents=["hen", "fox"], top_n=1, return_documents=True)
    _, output, _ = await ended(client, await submit(client, [asked], "/v1/rerank"))
    [best] = output["best"]["response"]["body"]["results"]
    assert best == {"index": 1, "relevance_score": 1, "document": {"text": "fox"}}


async def test_completions_take_lists_of_prompts_and_embeddings_either_encoding(rig, runners):
    await rig.start()
    client = (await runners()).openai
    prompts = await submit(client, [row("list", COMPLETIONS, prompt=["a", "b", "c"], n=2, max_tokens=2)], COMPLETIONS)
    rows = [row(each, EMBEDDINGS, input=["one", "three"], encoding_format=each) for each in ("float", "base64")]
    vectors = await submit(client, rows, EMBEDDINGS)

    batch, output, _ = await ended(client, prompts)
    answer = Completion.model_validate(output["list"]["response"]["body"])
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert (answer.usage.completion_tokens, batch.usage.output_tokens, batch.error_file_id) == (12, 12, None)
    _, output, _ = await ended(client, vectors)
    plain, packed = (output[each]["response"]["body"]["data"][1]["embedding"] for each in ("float", "base64"))
    assert plain == list(array("f", base64.b64decode(packed))) == vector_of("three")


async def test_an_invalid_file_fails_with_line_numbers_and_runs_nothing(rig, runners, monkeypatch):
    monkeypatch.setattr(lines, "LINE_BYTES", 300_000)
    monkeypatch.setattr(lines, "MOST_ROWS", 120)
    await rig.start()
    client = (await runners()).openai

    async def faults(rows):
        batch, *_ = await ended(client, await submit(client, rows))
        assert (batch.status, batch.in_progress_at, batch.output_file_id) == ("failed", None, None)
        assert batch.failed_at
        return [(each.line, each.code, each.param) for each in batch.errors.data]

    bad = [
        (b'{"custom_id": ', "invalid_json_line", None),
        (b"\xff\xfe", "invalid_json_line", None),
        (b"[" * 5000, "invalid_json_line", None),
        ([], "invalid_json_line", None),
        (row("first"), "duplicate_custom_id", "custom_id"),
        (row(1) | {"custom_id": None}, "missing_required_parameter", "custom_id"),
        (row("\ud800"), "invalid_value", "custom_id"),
        (row(2) | {"method": "GET"}, "invalid_value", "method"),
        (row(3, EMBEDDINGS), "mismatched_url", "url"),
        (row(4, user="x" * 900_000), "line_too_long", None),
        (row(5) | {"body": "text"}, "invalid_value", "body"),
        (row(6) | {"\ud800": 1}, "unknown_parameter", "\\ud800"),
    ]
    assert await faults([row("first"), b"", *(each[0] for each in bad)]) == [
        (line, *each[1:]) for line, each in enumerate(bad, 3)
    ]
    assert await faults([b" ", b""]) == [(None, "empty_file", None)]
    assert await faults([row(1, model="typo")]) == [(1, "model_not_found", "body.model")]
    assert await faults(map(row, range(125))) == [(121, "too_many_tasks", None)]
    assert len(await faults([b"x"] * 110)) == 100
    assert await rig.settled() == []


async def test_a_bad_request_names_its_field_and_batches_are_counted_listed_and_forgotten(rig, gateways, monkeypatch):
    await rig.start(workers=0, tenants={"default": {"batches": 3}})
    both = [await gateways(), await gateways()]
    client = both[0].openai
    batch, notes = [await client.files.create(file=("a", b"{}"), purpose=each) for each in ("batch", "user_data")]
    good = {"input_file_id": batch.id, "endpoint": CHAT, "completion_window": "24h"}
    for wrong in (
        {"input_file_id": None},
        {"input_file_id": notes.id},
        {"endpoint": "/v1/responses"},
        {"endpoint": []},
        {"completion_window": "8d"},
        {"completion_window": "soon"},
        {"metadata": {"key": 1}},
        {"metadata": {"key": "x" * 513}},
        {"metadata": dict.fromkeys(map(str, range(17)), "")},
        {"output_expires_after": 3600},
        {"colour": "red"},
    ):
        response = await both[0].http.post("/v1/batches", json=good | wrong)
        assert (response.status, (await response.json())["error"]["param"]) == (400, *wrong)

    tried = await asyncio.gather(*(each.openai.batches.create(**good) for each in both * 3), return_exceptions=True)
    ids = sorted((each.id for each in tried if isinstance(each, Batch)), reverse=True)
    assert [each.code for each in tried if not isinstance(each, Batch)] == ["batch_limit_exceeded"] * 3
    assert [each.id async for each in client.batches.list(limit=2)] == ids

    store, later_s = both[0].services.store, time.time() + 31 * 86_400
    await store.unfinished.remove("default", ids[0])
    monkeypatch.setattr(time, "time", lambda: later_s)
    await store.sweep()
    assert [each.id async for each in client.batches.list()] == ids[1:]


@pytest.mark.parametrize("end", ["cancelled", "expired"])
async def test_a_batch_that_ends_early_keeps_what_was_finished(rig, gateways, runners, monkeypatch, end):
    monkeypatch.setattr(exchange, "WINDOW_JOBS", 1)
    monkeypatch.setattr(exchange, "BURST_JOBS", 4)
    await rig.start(worker={"slots": 4}, **QUICK)
    await runners()
    client = (await gateways()).openai
    made = await submit(client, [row(n) if n < 3 else row(n, **ENDLESS) for n in range(40)], completion_window="1h")
    await once(client, made, lambda now: now.request_counts.completed == 3)
    if end == "cancelled":
        assert (await client.batches.cancel(made.id)).status == "cancelling"
    else:
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + 3600)
    batch, output, errors = await ended(client, made)

    assert (batch.status, batch.completed_at, sorted(output)) == (end, None, ["0", "1", "2"])
    assert getattr(batch, f"{end}_at")
    assert codes(errors) == {str(n): f"batch_{end}" for n in range(3, 40)}
    bills = await rig.settled()
    assert len(bills) < 20  # most rows never became jobs
    check_usage(batch, bills)
    if end == "cancelled":
        assert (await client.batches.cancel(made.id)).to_dict() == batch.to_dict()


async def test_a_batch_waits_for_a_gateway_to_run_it_and_keeps_its_deleted_input(rig, gateways, runners):
    await rig.start()
    first = await gateways()
    kept, dropped = [await submit(first.openai, [row(1), row(2)]) for _ in range(2)]
    await first.openai.batches.cancel(dropped.id)
    for each in (kept, dropped):
        await first.openai.files.delete(each.input_file_id)
    await first.services.store.sweep()
    await first.kill()

    second = await runners()
    batch, output, _ = await ended(second.openai, kept)
    cancelled, _, errors = await ended(second.openai, dropped)
    assert (sorted(output), codes(errors)) == (["1", "2"], dict.fromkeys("12", "batch_cancelled"))
    assert {bill.run for bill in await rig.settled()} == {kept.id}

    async def only_output_is_left():
        return {id for _, id in await second.services.store.files.names()} == {
            batch.output_file_id,
            cancelled.error_file_id,
        }

    await until(only_output_is_left)


async def test_answers_outlast_the_retention_of_results_and_a_lost_job_is_sent_again(rig, runners):
    await rig.start(workers=0, streams={"retention_s": 2}, worker={"lease_s": 1}, **QUICK)
    await rig.kill(rig.dispatcher)
    client = (await runners()).openai
    made = await submit(client, [row("early"), row("late", **ENDLESS)])

    async def queued():
        return (await jetstream.stream_info(rig.operator, rig.names.jobs_stream)).state.messages == 2

    await until(queued)
    await jetstream.purge_below(rig.operator, rig.names.jobs_stream, 3)
    await rig.add_dispatcher()
    await rig.add_worker()

    async def trimmed():
        state = (await jetstream.stream_info(rig.operator, rig.names.results_stream)).state
        return (await results.horizon(rig.operator)).seq and not state.messages

    await until(trimmed)
    await client.batches.cancel(made.id)
    _, output, errors = await ended(client, made)
    assert (list(output), list(errors)) == (["early"], ["late"])


async def test_rows_that_there_is_no_room_to_answer_are_not_run(rig, runners, monkeypatch):
    monkeypatch.setattr(exchange, "WINDOW_JOBS", 1)
    monkeypatch.setattr(exchange, "BURST_JOBS", 1)
    await rig.start(worker={"slots": 1}, tenants={"default": {"files_mb": 1}})
    client = (await runners()).openai
    batch, output, errors = await ended(
        client, await submit(client, [row(n, metadata={"width": "70000"}) for n in range(30)])
    )
    assert set(codes(errors).values()) == {"storage_limit_exceeded"}
    assert 5 <= len(output) == len(await rig.settled())
    again = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
    with pytest.raises(openai.RateLimitError, match="Delete some"):
        await client.batches.create(**again)
    await client.files.delete(batch.output_file_id)
    await client.batches.create(**again)


async def test_rows_beyond_the_budget_go_to_the_error_file(rig, runners):
    await rig.start(tenants={"default": {"budget": "0.01"}})
    client = (await runners()).openai
    _, output, errors = await ended(client, await submit(client, [row("cheap"), row("dear", max_tokens=10_000)]))
    assert (list(output), codes(errors)) == (["cheap"], {"dear": "budget_exceeded"})
    assert errors["dear"]["response"]["status_code"] == 429


async def test_a_row_that_no_worker_of_its_model_could_run_goes_to_the_error_file(rig, runners):
    await rig.start(workers=0)
    await rig.add_worker(kinds=("chat",), features=())
    client = (await runners()).openai
    chats = await submit(client, [row("plain"), row("biased", logit_bias={"1": 5})])
    vectors = await submit(client, [row("vector", EMBEDDINGS, input="one")], EMBEDDINGS)

    _, output, errors = await ended(client, chats)
    assert (list(output), codes(errors)) == (["plain"], {"biased": "unsupported_parameter"})
    assert errors["biased"]["response"]["body"]["error"]["param"] == "logit_bias"
    assert codes((await ended(client, vectors))[2]) == {"vector": "unsupported_model"}


async def test_a_batch_waits_for_a_model_whose_workers_left_before_its_gateway_started(rig, runners):
    await rig.start(workers=0)
    engine, first = await rig.add_worker("unlisted"), await runners()
    await until(Roster(rig.operator).models)
    first.runner.cancel()
    await rig.stop(engine.worker)

    async def no_workers():
        return not (await overview.fleet(rig.operator)).workers

    await until(no_workers)
    client = (await runners()).openai
    made = await submit(client, [row(2, model="unlisted")])
    assert (await once(client, made, lambda now: now.status != "validating")).status == "in_progress"
    await rig.add_worker("unlisted")
    assert list((await ended(client, made))[1]) == ["2"]


async def test_one_idempotency_key_makes_one_batch(rig, gateways, runners):
    await rig.start()
    both, key = [await gateways(), await gateways()], {"Idempotency-Key": "one"}
    client, store = both[0].openai, both[0].services.store
    file = await client.files.create(file=("in.jsonl", json.dumps(row(1)).encode()), purpose="batch")
    asked = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h", "extra_headers": key}
    with pytest.raises(openai.NotFoundError):  # which does not use the key up
        await client.batches.create(**asked | {"input_file_id": "file-absent"})
    made = await asyncio.gather(*(each.openai.batches.create(**asked) for each in both * 3))
    [id] = {each.id for each in made}
    assert await store.unfinished.names() == await store.batches.names() == [("default", id)]
    with pytest.raises(openai.ConflictError):
        await client.batches.create(**asked, metadata={"night": "2"})

    await store.batches.remove("default", id)  # as if its gateway had died before it wrote that
    await client.batches.create(**asked)
    await runners()
    await ended(client, made[0])
    await client.files.delete(file.id)
    again = await client.batches.with_raw_response.create(**asked)
    assert (again.parse().status, again.headers["idempotent-replayed"]) == ("completed", "true")
    assert len(await rig.settled()) == 1
    with pytest.raises(openai.NotFoundError):
        await both[0].client("other").batches.create(**asked)


async def test_a_gateway_that_stops_hands_its_batches_on_without_their_lease_running_out(rig, runners):
    await rig.start(workers=0, gateway={"batch_lease_s": 1e6})
    first = await runners()
    made = await submit(first.openai, [row(1)])

    async def queued():
        return (await jetstream.stream_info(rig.operator, rig.names.jobs_stream)).state.messages

    await until(queued)
    first.runner.cancel()
    await asyncio.wait([first.runner])
    await rig.add_worker()
    _, output, _ = await ended((await runners()).openai, made)
    assert (list(output), len(await rig.settled())) == (["1"], 1)


async def test_a_batch_whose_input_is_lost_fails(rig, gateways, runners):
    await rig.start(workers=0)
    client = (await gateways()).openai
    made = await submit(client, [row(1)])
    await shelf.discard(rig.operator, "default", made.input_file_id)
    await runners()
    batch, *_ = await ended(client, made)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "input_file_lost")


async def test_a_batch_outlives_a_killed_gateway_and_a_frozen_one_and_bills_each_row_once(rig, gateways, tmp_path):
    """The gateways that run it are processes. The client asks one that runs nothing."""
    await rig.start(worker={"slots": 32}, **QUICK)
    front = await gateways()
    client, total = front.openai, 600

    async def holder():
        return (await front.services.store.batch("default", made.id)).holder

    async with Deployment(tmp_path, rig.url, rig.db_url) as farm:
        settings = f'prefix = "{rig.prefix}"\n[gateway]\nbatch_lease_s = 1\n[models."{MODEL}"]\n'
        (tmp_path / "farm.toml").write_text(settings)
        first, second = farm.spawn("gateway"), farm.spawn("gateway")
        for gateway in (first, second):
            await gateway.until_status(200)
        await rig.stop(rig.engines[0].worker)
        second.signal(signal.SIGSTOP)
        made = await submit(client, [row(n, metadata=slow(0.04)) for n in range(total)])
        await once(client, made, lambda now: now.status == "in_progress")
        first_hold = await holder()
        engine = await rig.add_worker()
        await once(client, made, lambda now: now.request_counts.completed)
        first.signal(signal.SIGSTOP)
        await rig.stop(engine.worker)
        second.signal(signal.SIGCONT)

        async def taken_over():
            return await holder() != first_hold

        await until(taken_over)
        first.signal(signal.SIGCONT)  # it has results that it never wrote down, and is no longer allowed to
        await until(lambda: "taken over" in first.log.read_text())
        before = (await client.batches.retrieve(made.id)).request_counts.completed
        await rig.add_worker()
        await once(client, made, lambda now: now.request_counts.completed > before)
        second.kill()
        batch, output, _ = await ended(client, made)

    assert (batch.status, len(output)) == ("completed", total)
    bills = await rig.settled()
    assert sorted(bill.job_id for bill in bills) == sorted(f"{n + 1}-0" for n in range(total))
    check_usage(batch, bills)
