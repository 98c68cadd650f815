"""Times the cases on vLLM, in a process of its own. Usage: python -m benchmarks.gpu.vllm_run MODEL DTYPE REPORT.json"""

import json
import sys
import time
from pathlib import Path

from benchmarks.gpu.cases import CASES, CONTEXT_TOKENS, LLAMA_8B, SLOTS, WARM_UP


def main() -> None:
    from vllm import LLM, SamplingParams

    model, dtype, report = sys.argv[1:]
    llm = LLM(model, dtype=dtype, max_model_len=CONTEXT_TOKENS, max_num_seqs=SLOTS, gpu_memory_utilization=0.85)
    seconds = {}
    for case in (WARM_UP, *CASES):
        prompts = [{"prompt_token_ids": prompt} for prompt in case.prompts(LLAMA_8B.vocabulary)]
        settings = SamplingParams(temperature=case.temperature, max_tokens=case.output_tokens, ignore_eos=True)
        started_s = time.perf_counter()
        llm.generate(prompts, settings, use_tqdm=False)
        seconds[case.name] = time.perf_counter() - started_s
        Path(report).write_text(json.dumps(seconds))  # each time, since the next case may be cut short


if __name__ == "__main__":
    main()
