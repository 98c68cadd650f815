"""The whole path on a real model: the farm's answers are transformers', and its bill is their usage."""

import asyncio
import contextlib
import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from jetfarm.db import bills
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.rig import PRICES, cost_nanos

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # layers, keys and values, KV heads, head size, float32
SYSTEM = "You are a careful assistant. Follow the user's instruction exactly, and add nothing of your own."
ASKS = [
    "Repeat this list three times: apples, pears, plums, cherries, apples, pears, plums, cherries.",
    "Print this code again:\ndef add(first, second):\n    total = first + second\n    return total",
    "Count from 1 to 30, with commas.",
    "Explain in a few sentences why the sea is salty.",
    "Write 'thank you' in Japanese and Chinese, with an emoji.",
    "Copy this sentence twice: the quick brown fox jumps over the lazy dog near the river bank.",
    "Describe how to boil an egg.",
    "Give me a recipe for pancakes.",
]


async def test_with_sharing_preemption_and_speculation_at_work(rig):
    farm = await rig.start(workers=0, models={MODEL: PRICES})
    options = EngineOptions(MODEL, dtype="float32", device="cpu", kv_cache_bytes=320 * TOKEN_BYTES)
    chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": ask}] for ask in ASKS]
    with contextlib.closing(await asyncio.to_thread(TorchEngine, options)) as engine:
        leasing = await rig.add_worker(MODEL, Overbooked(engine))
        shared = {"model": MODEL, "max_tokens": 96, "temperature": 0, "logprobs": True, "stream": True}
        jobs = await farm.submit_many([{"messages": chat} for chat in chats], **shared)
        streamed = await asyncio.gather(*map(text_of, jobs))
        results = [await job.result() for job in jobs]
        await rig.settled()
        await rig.kill(leasing.worker)
        capacity = engine.capacity()

    assert capacity.preemptions > 0
    assert capacity.accepted_tokens > 0
    assert streamed == [result.text for result in results]
    [bill] = bills.usage(rig.db, None)
    assert bill.cached_tokens == sum(result.usage.cached_tokens for result in results) > 0
    assert bill.prompt_tokens == sum(result.usage.prompt_tokens for result in results)
    assert bill.completion_tokens == sum(len(result.choices[0].token_ids) for result in results)
    assert bill.cost_nanos == sum(cost_nanos(result.usage) for result in results)
    assert bill.worker_us == pytest.approx(capacity.busy_s * 1e6, rel=0.05)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for chat, result in zip(chats, results, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        [choice] = result.choices
        with torch.inference_mode():
            expected = (
                reference(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            )
        ours = expected[range(len(choice.token_ids)), choice.token_ids]
        assert result.usage.prompt_tokens == len(prompt)
        assert (expected.max(-1).values - ours).max() < 1e-4  # the greedy token, near-ties aside
        assert [token.logprob for token in choice.logprobs] == pytest.approx(ours.tolist(), abs=1e-3)
        assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)


async def text_of(job):
    return "".join([chunk.text async for chunk in job.stream()])


class Overbooked:
    """Leases more KV tokens than the engine has, as happens whenever the dispatcher's estimates run low."""

    def __init__(self, engine):
        self.submit, self.abort, self.outputs = engine.submit, engine.abort, engine.outputs
        self._engine = engine

    def capacity(self):
        return dataclasses.replace(self._engine.capacity(), kv_tokens=100_000)
