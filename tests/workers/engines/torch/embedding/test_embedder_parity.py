"""Against plain transformers, on a GPU if there is one. Nothing here needs a download or sentence-transformers."""

import pytest
import torch
import transformers

from jetfarm.workers.engines import host
from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.embedding.families import DECODERS, ENCODERS
from jetfarm.workers.engines.torch.embedding.fused import FusedEncoder
from jetfarm.workers.engines.torch.hardware import Hardware
from tests.workers.engines.driving import ask, request, run
from tests.workers.engines.torch.embedding.models import TEXTS, plain_states, plain_vectors, save_embedder, vectors_of

CUDA = torch.cuda.is_available()


async def embed(engine, texts=TEXTS):
    return vectors_of(await ask(engine, input=texts))


@pytest.mark.parametrize("family", [*ENCODERS, *DECODERS])
async def test_vectors_are_those_of_transformers_with_the_kernels_and_without(family, start, tmp_path, monkeypatch):
    model = save_embedder(tmp_path, family, **({"sliding_window": 24} if family == "mistral" else {}))
    expected, engine = plain_vectors(model, TEXTS), start(model)
    assert (engine.capacity().kinds, engine.capacity().dtype) == (("embed",), "float32")
    torch.testing.assert_close(await embed(engine), expected, atol=1e-5, rtol=0)
    monkeypatch.setattr(native, "variants", list)
    torch.testing.assert_close(await embed(start(model)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", native.variants())
async def test_every_kernel_variant_gives_the_same_bits_in_any_batch(variant, dtype, start, tmp_path, monkeypatch):
    kernels = native.Kernels(variant, getattr(torch, dtype), threads=2)
    hardware = Hardware(torch.device("cpu"), kernels.dtype, 2, kernels, native_products=True)
    monkeypatch.setattr("jetfarm.workers.engines.torch.embedding.assembly.choose_hardware", lambda _: hardware)
    model = save_embedder(tmp_path, "mpnet", num_attention_heads=2)  # a bias, and heads of one span and a part
    engine = start(model, device="cpu", dtype=dtype)
    assert isinstance(engine._embedder.encoder, FusedEncoder)
    together = await embed(engine)
    torch.testing.assert_close(together, plain_vectors(model, TEXTS), atol=1e-5 if dtype == "float32" else 2e-2, rtol=0)
    assert torch.equal(torch.cat([await embed(engine, text) for text in TEXTS]), together)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 3e-2), ("float16", 4e-3)])
async def test_narrow_dtypes_stay_close(dtype, tolerance, start, tiny_bert):
    engine = start(dtype=dtype)
    assert engine.capacity().dtype == dtype
    torch.testing.assert_close(await embed(engine), plain_vectors(tiny_bert, TEXTS), atol=tolerance, rtol=0)


async def test_another_activation_than_gelu_is_honoured(start, tmp_path):
    model = save_embedder(tmp_path, hidden_act="relu")
    torch.testing.assert_close(await embed(start(model)), plain_vectors(model, TEXTS), atol=1e-5, rtol=0)


async def test_every_pooling_mode_leaves_out_a_prompt_that_is_not_to_be_pooled(start, tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    pooling = ("Pooling", {"pooling_mode": modes, "include_prompt": False})
    model = save_embedder(tmp_path, modules=[pooling], whole={"prompts": {"q": "ND\n"}, "default_prompt_name": "q"})
    expected = []
    for states in plain_states(model, ["ND\n" + text for text in TEXTS]):
        own, weights = states[3:], torch.arange(4, len(states) + 1.0)  # behind the opening token, ND and the newline
        means = [own.mean(0), own.sum(0) / len(own) ** 0.5, weights @ own / weights.sum()]
        expected.append(torch.cat([own[-1], own[0], own.amax(0), *means]))
    replies = await run(start(model), *(request(input=text) for text in TEXTS))
    torch.testing.assert_close(vectors_of(*replies), torch.stack(expected), atol=1e-4, rtol=1e-4)


def test_the_automatic_dtype_never_rounds_published_weights(start, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cpu_flags", lambda: {"avx512_bf16"})
    model = save_embedder(tmp_path)
    assert start(model, device="cpu").capacity().dtype == "float32"
    transformers.AutoModel.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(model)
    assert start(model, device="cpu").capacity().dtype == "bfloat16"
    transformers.AutoModel.from_pretrained(model, dtype=torch.float16).save_pretrained(model)
    assert start(model).capacity().dtype == ("float16" if CUDA else "float32")


@pytest.mark.skipif(not set(native.variants()) - set(native.WITHOUT_BYTE_PRODUCTS), reason="no products of bytes")
@pytest.mark.parametrize(("quantize", "least_cosine"), [("int8", 0.999), ("int4", 0.93)])
async def test_quantised_weights_are_smaller_and_point_the_same_way(quantize, least_cosine, start, tiny_bert):
    engine = start(device="cpu", quantize=quantize)
    assert engine.capacity().weight_bytes < start(device="cpu").capacity().weight_bytes * 0.8
    assert (await embed(engine) * plain_vectors(tiny_bert, TEXTS)).sum(1).min() > least_cosine


@pytest.mark.skipif(not CUDA, reason="no GPU")
def test_on_a_gpu_the_weights_are_there_and_quantising_is_refused(start):
    before = torch.cuda.memory_allocated()
    engine = start()
    assert torch.cuda.memory_allocated() - before >= engine.capacity().weight_bytes / 2
    with pytest.raises(Misconfigured, match="--quantize int8"):
        start(quantize="int8")
