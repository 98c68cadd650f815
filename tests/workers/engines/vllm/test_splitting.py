"""Two real vLLM engines, one computing the prompts that the other generates from."""

import dataclasses
import itertools
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import transformers

from jetfarm.protocol.results import Choice
from jetfarm.workers.engines.interface import Misconfigured, Missing
from jetfarm.workers.engines.splitting import HandOverFailed, PrefillRequest
from tests.faults.watching import check_billed_once
from tests.rig import MODEL
from tests.servers import until
from tests.workers.engines.driving import collect, join, request, run
from tests.workers.engines.vllm_server import SLOTS

pytestmark = pytest.mark.vllm

BLOCK = 32
PROMPT = [3 + at * at % 289 for at in range(700)]  # three of the prefill engine's steps
_numbers = itertools.count(10**6)


@dataclasses.dataclass
class Pair:
    """Does the workers' part."""

    prefiller: object
    decoder: object
    core: multiprocessing.Process  # the prefiller's
    tenant: str  # a new one for each test, so that it starts with nothing cached

    def job(self, prompt=PROMPT, **fields):
        fields = {"tenant": self.tenant, "max_tokens": 8, "min_tokens": 8, "logprobs": 0} | fields
        return dataclasses.replace(request(prompt=prompt, **fields), split=True)

    async def missing(self, job):
        self.decoder.submit([job])
        [output] = await self.decoder.outputs()
        return output.missing

    async def piece(self, job, missing):
        number = next(_numbers)
        self.prefiller.prefill(PrefillRequest(number, job.tenant, job.priority, missing))
        try:
            piece = await self.prefiller.next_piece(number)
            assert await self.prefiller.next_piece(number) is None
            return piece
        finally:
            self.prefiller.abort(number)

    async def offer(self, job):
        missing = await self.missing(job)
        await self.decoder.store(job.id, await self.piece(job, missing))
        return missing

    async def finish(self, *jobs):
        """Their replies, and the prompt tokens that the decoder computed for them."""
        before = self.decoder.capacity().prefill_tokens
        for job in jobs:
            self.decoder.proceed(job.id)
        return *await collect(self.decoder, jobs), self.decoder.capacity().prefill_tokens - before

    def expire(self, job):
        """As the offer's timer would."""
        self.decoder._post(lambda: self.decoder._decoder._expire(job.id))

    async def fill_slots(self, priority):
        body = {"prompt": "The", "max_tokens": 400, "min_tokens": 400}
        backlog, outputs = [request(priority=priority, stream=True, **body) for _ in range(SLOTS)], []
        self.decoder.submit(backlog)
        while len({output.request_id for output in outputs}) < SLOTS:
            outputs += await self.decoder.outputs()
        return backlog, outputs


@pytest.fixture(scope="module")
def kv_transfer(tmp_path_factory):
    """With NIXL installed beside vLLM, JETFARM_KV_CONNECTOR=NixlConnector runs the same tests through that."""
    extra = {"shared_storage_path": str(tmp_path_factory.mktemp("pages")), "max_storage_mb": 8}
    connector = os.environ.get("JETFARM_KV_CONNECTOR", "ExampleConnector")
    return {"kv_connector": connector, "kv_connector_extra_config": extra}


@pytest.fixture(scope="module")
def engines(start_vllm, shared_model, kv_transfer):
    others = set(multiprocessing.active_children())
    arguments = {"max_num_batched_tokens": 256, "kv_transfer_config": kv_transfer}
    with start_vllm(shared_model, arguments, role="prefill") as prefiller:
        [core] = set(multiprocessing.active_children()) - others
        with start_vllm(shared_model, arguments, role="decode") as decoder:
            yield prefiller, decoder, core


@pytest.fixture
def pair(engines):
    return Pair(*engines, f"split-{next(_numbers)}")


@pytest.fixture
def folder(kv_transfer):
    if kv_transfer["kv_connector"] != "ExampleConnector":
        pytest.skip("this connector keeps no files")
    return Path(kv_transfer["kv_connector_extra_config"]["shared_storage_path"])


def test_the_folder_refuses_state_space_layers(start_vllm, tmp_path):
    transformers.MambaConfig(architectures=["MambaForCausalLM"]).save_pretrained(tmp_path)
    transfer = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)}}
    with pytest.raises(Misconfigured, match="has state-space layers"):
        start_vllm(str(tmp_path), {"kv_transfer_config": transfer, "max_model_len": 256}, role="decode")


async def test_the_decoder_gives_transformers_answer_without_computing_the_prompt(pair, shared_reference):
    job, before = pair.job(), pair.prefiller.capacity()
    assert pair.prefiller.kv_layout() == pair.decoder.kv_layout() != ""
    await pair.offer(job)
    reply, computed = await pair.finish(job)
    shared_reference.check_greedy(PROMPT, reply.choice)
    assert 0 < computed <= BLOCK
    assert (reply.last.prompt_tokens, reply.last.cached_tokens) == (700, 0)
    after = pair.prefiller.capacity()
    assert (after.prefill_tokens - before.prefill_tokens, after.decode_tokens) == (700, before.decode_tokens)


async def test_what_the_decoder_holds_is_not_asked_for_and_only_for_that_tenant(pair, shared_reference):
    await run(pair.decoder, request(tenant=pair.tenant, prompt=PROMPT[:330], max_tokens=1))
    for tenant, held in ((pair.tenant, 320), (f"{pair.tenant}-other", 0)):
        job, before = pair.job(tenant=tenant), pair.prefiller.capacity().prefill_tokens
        assert (await pair.offer(job)).held == held
        reply, computed = await pair.finish(job)
        shared_reference.check_greedy(PROMPT, reply.choice)
        assert (reply.last.cached_tokens, pair.prefiller.capacity().prefill_tokens - before) == (held, 700)
        assert computed <= BLOCK
    [again] = await run(pair.decoder, pair.job())
    assert [(output.missing, output.cached_tokens) for output in again.outputs] == [(Missing(()), 0), (None, 672)]


async def test_choices_and_jobs_that_share_a_prefix_are_billed_as_with_no_split(pair, shared_reference):
    prompts = [PROMPT[:512], PROMPT[:400] + PROMPT[:113]]  # the first ends with a block
    jobs = [pair.job(prompt, n=3) for prompt in prompts]
    for job in jobs:
        await pair.offer(job)
    *replies, computed = await pair.finish(*jobs)
    plain = await run(pair.decoder, *(request(tenant=f"{pair.tenant}-plain", prompt=each, n=3) for each in prompts))
    assert [reply.last.cached_tokens for reply in replies] == [reply.last.cached_tokens for reply in plain] == [0, 384]
    assert computed <= 6 * BLOCK
    for prompt, reply in zip(prompts, replies, strict=True):
        for index in range(3):
            shared_reference.check_greedy(prompt, join(reply.chunks, index))


async def test_a_lost_workers_stream_is_continued_from_handed_over_pages(pair, shared_reference):
    logged = Choice(0, " the", shared_reference.tokenizer.encode(" the"))
    job = pair.job(resume=[logged])
    assert (await pair.offer(job)).tokens == PROMPT + logged.token_ids
    reply, computed = await pair.finish(job)
    [chunk] = reply.chunks
    expected = shared_reference.logprobs(PROMPT + logged.token_ids, chunk.token_ids)
    assert [entry.logprob for entry in chunk.logprobs] == pytest.approx(expected, abs=1e-3)
    assert computed <= BLOCK


async def test_a_prompt_that_needs_its_logits_is_computed_by_the_decoder(pair):
    scoring = dataclasses.replace(request(tenant=pair.tenant, prompt=" the" * 200, choices=[" dog"]), split=True)
    for reply in await run(pair.decoder, scoring, pair.job(echo=True)):
        assert [(output.missing, output.error) for output in reply.outputs] == [(Missing(()), None), (None, None)]


@pytest.mark.parametrize("fault", ["tenant", "prompt", "bit"])
async def test_a_wrong_piece_is_refused_and_the_prompt_computed(fault, pair, shared_reference):
    job = pair.job()
    missing = await pair.missing(job)
    asked = dataclasses.replace(job, tenant="another") if fault == "tenant" else job
    piece = await pair.piece(asked, Missing([4, *PROMPT[1:]]) if fault == "prompt" else missing)
    data = piece.data[:-1] + bytes([piece.data[-1] ^ (fault == "bit")])
    with pytest.raises(HandOverFailed, match="damaged, or is for another"):
        await pair.decoder.store(job.id, dataclasses.replace(piece, data=data))
    reply, computed = await pair.finish(job)
    shared_reference.check_greedy(PROMPT, reply.choice)
    assert computed == 700


@pytest.mark.parametrize(("fault", "loaded"), [("none", 672), ("gone", 0), ("flipped", 0), ("cut", 0)])
async def test_a_file_is_used_only_if_it_is_sound_and_then_deleted(fault, loaded, pair, folder, shared_reference):
    job, others = pair.job(), set(folder.iterdir())
    await pair.offer(job)
    [path] = set(folder.iterdir()) - others
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= fault == "flipped"
    path.write_bytes(data[: len(data) // 2] if fault == "cut" else data)
    if fault == "gone":
        path.unlink()
    reply, computed = await pair.finish(job)
    shared_reference.check_greedy(PROMPT, reply.choice)
    assert (computed, reply.last.cached_tokens, path.exists()) == (700 - loaded, 0, False)


async def test_a_full_folder_takes_no_more_until_its_old_files_are_swept(pair, folder, shared_reference):
    job, left, foreign = pair.job(), folder / "jetfarm-left-0.kv", folder / "notes.txt"
    left.write_bytes(bytes(8 << 20))
    foreign.touch()
    others = set(folder.iterdir())
    await pair.offer(job)
    assert set(folder.iterdir()) <= others
    reply, computed = await pair.finish(job)
    shared_reference.check_greedy(PROMPT, reply.choice)
    assert computed == 700
    for path in (left, foreign):
        os.utime(path, (0, 0))
    await until(lambda: not left.exists())
    assert foreign.exists()


async def test_pages_that_come_late_are_not_used(pair, shared_reference, monkeypatch):
    job, session = pair.job(), pair.decoder._session
    add = session.add
    await pair.offer(job)
    monkeypatch.setattr(session, "add", lambda job, transfer: add(job, dataclasses.replace(transfer, expires_at=0.0)))
    reply, computed = await pair.finish(job)
    shared_reference.check_greedy(PROMPT, reply.choice)
    assert (computed, reply.last.cached_tokens) == (700, 0)


async def test_a_job_whose_offer_expires_in_the_queue_runs_without_it(pair, folder, shared_reference):
    job, others = pair.job(), set(folder.iterdir())
    await pair.offer(job)
    [path] = set(folder.iterdir()) - others
    backlog, outputs = await pair.fill_slots(priority=1)
    before = pair.decoder.capacity().prefill_tokens
    pair.decoder.proceed(job.id)
    pair.expire(job)
    await until(lambda: not path.exists())
    for each in backlog:
        pair.decoder.abort(each.id)
    reply, *_ = await collect(pair.decoder, [job, *backlog], outputs)
    shared_reference.check_greedy(PROMPT, reply.choice)
    assert (pair.decoder.capacity().prefill_tokens - before, reply.last.cached_tokens) == (700, 0)


async def test_an_offer_that_expires_while_the_decoder_computes_changes_no_bill(
    pair, folder, shared_reference, monkeypatch
):
    job, session, others = pair.job(PROMPT * 2), pair.decoder._session, set(folder.iterdir())
    await pair.offer(job)
    [path] = set(folder.iterdir()) - others
    path.unlink()
    digest, before = session.digest, session.capacity.prefill_tokens

    def expire_after_a_step(step):
        outputs = digest(step)
        if session.capacity.prefill_tokens - before == 256:
            pair.expire(job)
        return outputs

    monkeypatch.setattr(session, "digest", expire_after_a_step)
    reply, computed = await pair.finish(job)
    shared_reference.check_greedy(PROMPT * 2, reply.choice)
    assert (computed, reply.last.cached_tokens) == (1400, 0)


async def test_a_prefill_engine_that_freezes_with_the_pages_costs_no_answer(pair, shared_reference):
    """A file outlasts it. NIXL's read never ends, and is given up when the offer expires."""
    job = pair.job()
    await pair.offer(job)
    os.kill(pair.core.pid, signal.SIGSTOP)
    try:
        reply, _ = await pair.finish(job)
    finally:
        os.kill(pair.core.pid, signal.SIGCONT)
    shared_reference.check_greedy(PROMPT, reply.choice)
    assert reply.last.cached_tokens == 0


async def test_a_job_is_aborted_while_it_waits_and_a_bad_prefill_fails_alone(pair):
    job = pair.job()
    await pair.missing(job)
    pair.decoder.abort(job.id)
    reply, computed = await pair.finish(job)
    assert (reply.last.aborted, reply.last.prompt_tokens, computed) == (True, 0, 0)
    for tokens, cause in (([], "no tokens"), ([10**6], "model lacks"), (PROMPT * 3, "vLLM refused")):
        with pytest.raises(HandOverFailed, match=cause):
            await pair.piece(job, Missing(tokens))


async def test_an_interactive_job_that_was_handed_over_still_gets_a_slot(pair, shared_reference):
    urgent = pair.job(priority=0)
    await pair.offer(urgent)
    backlog, outputs = await pair.fill_slots(priority=2)
    pair.decoder.proceed(urgent.id)
    while not any(output.done for output in outputs):
        outputs += await pair.decoder.outputs()
    assert next(output.request_id for output in outputs if output.done) == urgent.id
    for each in backlog:
        pair.decoder.abort(each.id)
    reply, *_ = await collect(pair.decoder, [urgent, *backlog], outputs)
    shared_reference.check_greedy(PROMPT, reply.choice)


async def test_a_split_farm_bills_once_and_answers_without_its_prefill_worker(pair, rig, shared_reference):
    farm, results = await rig.start(workers=0), []
    await rig.add_worker(engine=pair.prefiller, role="prefill")
    await rig.add_worker(engine=pair.decoder, role="decode")
    for prompt, computed in ((PROMPT[2:], range(1, BLOCK + 1)), (PROMPT[3:], [697])):
        before = pair.decoder.capacity().prefill_tokens
        job = await farm.submit(model=MODEL, prompt=prompt, max_tokens=8, temperature=0, logprobs=0)
        results.append(result := await job.result())
        shared_reference.check_greedy(prompt, result.choices[0])
        assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (len(prompt), 0)
        assert pair.decoder.capacity().prefill_tokens - before in computed
        if len(results) == 1:
            await rig.kill(pair.prefiller.worker)
    check_billed_once(await rig.settled(), results)


async def test_the_prefill_engines_death_costs_no_answer(pair, shared_reference):
    """The last test, as it leaves no prefill engine."""
    offered, later = pair.job(), pair.job(PROMPT[1:])
    await pair.offer(offered)
    missing = await pair.missing(later)
    pair.core.kill()
    with pytest.raises(HandOverFailed, match="stopped"):
        await pair.piece(later, missing)
    *replies, _ = await pair.finish(offered, later)
    for job, reply in zip((offered, later), replies, strict=True):
        shared_reference.check_greedy(job.body.prompt, reply.choice)
