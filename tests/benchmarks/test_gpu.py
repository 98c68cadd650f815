import re

import pytest
import torch
import transformers

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.cases import LLAMA_8B, TINY_CASES, Case, Llama


def test_the_tiny_mode_times_every_case_on_both_engines_and_leaves_nothing(tmp_path, capsys):
    main(["--tiny", "--scratch", str(tmp_path), "--quantize", "int8"])
    report = capsys.readouterr().out
    for case in TINY_CASES:
        for side in ("jetfarm", "jetfarm int8", "transformers"):
            assert re.search(rf"{case.name} +{side} +[\d.,]+ +[\d,]+ +[\d,]+ +[\d.]+% +[\d.]+%", report), report
    assert not list(tmp_path.iterdir())


def test_without_a_gpu_it_says_so_and_names_the_way_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"needs a CUDA GPU.*--tiny"):
        main([])


def test_the_shape_has_the_weights_of_an_8b_llama():
    config = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        matrices = sum(each.numel() for each in transformers.LlamaForCausalLM(config).parameters() if each.ndim == 2)
    assert LLAMA_8B.layer_weights + 2 * LLAMA_8B.head_weights == matrices


def test_the_least_work_counts_a_shared_prefix_once():
    model, case = Llama(1, 2, 1, 1, 1, 5), Case("", jobs=3, shared_tokens=2, own_tokens=1, output_tokens=2)
    assert (model.layer_weights, model.head_weights) == (22, 10)
    rows, pairs = 2 + 3 * 2, (1 + 2) + 3 * (3 + 4)
    assert case.least_operations(model) == 2 * rows * 22 + 2 * 6 * 10 + 4 * pairs * 2
    assert case.least_bytes(model, 0.5, 2) == 2 * (11 + 20) + (2 + 3 * 2) * 2 * 2 * 2
