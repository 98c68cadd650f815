"""The checker. It shares no code with jetfarm: it reads NATS and Postgres as docs/protocol.md describes them."""

import asyncio
import collections

import msgpack
import nats
import psycopg

STREAM = "jetfarm_RESULTS"


async def stored_results(url):
    """Every message in RESULTS, fetched by sequence from the stream's leader."""
    client = await nats.connect(url.split(","))
    jetstream = client.jetstream(timeout=30)
    state = (await jetstream.stream_info(STREAM)).state

    async def get(seq):
        try:
            return msgpack.unpackb((await jetstream.get_msg(STREAM, seq)).data)
        except nats.js.errors.NotFoundError:
            return None

    found = []
    for start in range(max(state.first_seq, 1), state.last_seq + 1, 200):
        found += await asyncio.gather(*map(get, range(start, min(start + 200, state.last_seq + 1))))
    await client.close()
    return [result for result in found if result]


def stored_bills(db_url):
    with psycopg.connect(db_url) as connection:
        query = "SELECT job_id, prompt_tokens, cached_tokens, completion_tokens, cost_nanos FROM bills"
        return connection.execute(query).fetchall()


def violations(accepted, chunks, results, bills):
    """Job ids by the promise that they break."""
    found = collections.defaultdict(list)
    results_of, bills_of = collections.defaultdict(list), collections.defaultdict(list)
    for result in results:
        results_of[result["id"]].append(result)
    for job_id, *numbers in bills:
        bills_of[job_id].append(tuple(numbers))
    for job_id in accepted.keys() | results_of.keys() | bills_of.keys():
        if problem := _problem(accepted.get(job_id), chunks.get(job_id, []), results_of[job_id], bills_of[job_id]):
            found[problem].append(job_id)
    return dict(found)


def _problem(job, chunks, results, bills):
    if job is None:
        return "never accepted"
    if len(results) != 1:
        return "second result" if results else "lost"
    if len(bills) != 1:
        return "second bill" if bills else "unbilled"
    [result], [bill] = results, bills
    if result["status"] != "ok":
        return "failed"
    [choice], usage, price = result["choices"], result["usage"], result["price"]
    prompt, cached, generated = usage["prompt_tokens"], usage["cached_tokens"], len(choice["token_ids"])
    cost = (prompt - cached) * price["input"] + cached * price["cached_input"] + generated * price["output"]
    if bill != (prompt, cached, generated, (cost + 500_000) // 10**6) or not cost:
        return "wrong bill"
    if generated > job["max_tokens"] or (generated < job["max_tokens"] and choice["finish_reason"] != "stop"):
        return "wrong length"
    if job.get("stream"):
        tokens = []
        for offset, token_ids, _ in chunks:
            if offset != len(tokens):
                return "broken stream"
            tokens += token_ids
        if tokens != choice["token_ids"] or "".join(text for *_, text in chunks) != choice["text"]:
            return "broken stream"
    return None
