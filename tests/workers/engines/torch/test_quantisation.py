"""--quantize through the whole engine. test_kernels.py has its products."""

import dataclasses
import random
import statistics

import pytest

from jetfarm.workers.engines.interface import EngineOptions, Misconfigured
from jetfarm.workers.engines.torch import hardware, native
from tests.workers.engines.driving import Reference, ask, request, run
from tests.workers.engines.tiny import save_tiny_model

needs_byte_products = pytest.mark.skipif(
    not set(native.variants()) - set(native.WITHOUT_BYTE_PRODUCTS), reason="this CPU cannot quantise"
)
PROMPT = random.Random(0).choices(range(3, 300), k=40)


@needs_byte_products
@pytest.mark.parametrize(("quantize", "error", "share"), [("int8", 0.2, 0.4), ("int4", 1.0, 0.3)])
@pytest.mark.parametrize(
    ("family", "dtype", "native_products"),
    [("llama", "float32", True), ("llama", "bfloat16", False), ("gpt2", "float32", False)],
)
async def test_a_quantised_model_is_smaller_and_stays_near_the_original(
    family, dtype, native_products, quantize, error, share, start, tmp_path, monkeypatch
):
    """Without `native_products`, as on Arm or AMX, only the quantised products are native."""
    sizes = {"hidden_size": 192, "initializer_range": 0.1, "tie_word_embeddings": True}
    model = save_tiny_model(tmp_path, family, **sizes)
    monkeypatch.setattr(
        "jetfarm.workers.engines.torch.assembly.choose_hardware",
        lambda options: dataclasses.replace(hardware.choose_hardware(options), native_products=native_products),
    )
    engine, reference = start(model, dtype=dtype, quantize=quantize, threads=1), Reference(model)
    choice = (await ask(engine, prompt=PROMPT, max_tokens=40, min_tokens=40, temperature=1, seed=0, logprobs=0)).choice
    expected = reference.logprobs(PROMPT, choice.token_ids)
    errors = [abs(entry.logprob - exact) for entry, exact in zip(choice.logprobs, expected, strict=True)]
    assert 1e-3 < statistics.mean(errors) < error
    assert engine.capacity().weight_bytes < share * sum(weight.nbytes for weight in reference.model.parameters())


@needs_byte_products
@pytest.mark.parametrize("quantize", ["int8", "int4"])
async def test_batching_sharing_and_drafts_change_no_quantised_answer(quantize, start, always_drafting):
    jobs = [{"prompt": PROMPT[:cut] + [5, 6, 7] * 4, "max_tokens": 20, "logprobs": 0} for cut in (40, 37, 32, 3)]
    busy, calm = start(quantize=quantize, threads=1), start(quantize=quantize, threads=1, speculation="off")
    together = await run(busy, *(request(**job) for job in jobs))
    alone = [await ask(calm, tenant=str(number), **job) for number, job in enumerate(jobs)]
    assert busy.capacity().drafted_tokens
    assert [reply.choice for reply in together] == [reply.choice for reply in alone]


@pytest.mark.parametrize(
    ("variants", "options", "reason"),
    [
        (["plain"], {"quantize": "int8"}, "--quantize int8: this CPU has no fast products of bytes"),
        ([], {"quantize": "int4"}, "--quantize int4: jetfarm's CPU kernels are not built"),
        (["plain"], {"quantize": "fp8"}, "'fp8'. Use int8 or int4"),
        pytest.param(None, {"quantize": "int8", "dtype": "float16"}, "needs --dtype", marks=needs_byte_products),
    ],
)
def test_a_quantisation_that_cannot_run_is_refused_with_the_reason(variants, options, reason, monkeypatch):
    if variants is not None:
        monkeypatch.setattr(native, "variants", lambda: variants)
    with pytest.raises(Misconfigured, match=reason):
        hardware.choose_hardware(EngineOptions("any", device="cpu", **options))
