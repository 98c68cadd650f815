"""One vLLM process: load, warm up, then time each workload from an empty prefix cache.

This file runs in vLLM's own venv, so it imports nothing from jetfarm or from its neighbours.
Usage: vllm_session.py PLAN.json REPORT.json
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def answer(llm: Any, rows: list[Row], one_at_a_time: bool = False) -> Row:
    """By default, hand over all of a Batch file's rows at once, so that vLLM batches them as it likes."""
    from vllm import SamplingParams

    bodies = [row["body"] for row in rows]
    params = [SamplingParams(temperature=body["temperature"], max_tokens=body["max_tokens"]) for body in bodies]
    chats = [body["messages"] for body in bodies]
    if one_at_a_time:
        outputs = [llm.chat(chat, each, use_tqdm=False)[0] for chat, each in zip(chats, params, strict=True)]
    else:
        outputs = llm.chat(chats, params, use_tqdm=False)
    return {
        "texts": [output.outputs[0].text for output in outputs],
        "output_tokens": sum(len(output.outputs[0].token_ids) for output in outputs),
        "cached_tokens": sum(output.num_cached_tokens or 0 for output in outputs),
    }


def score(llm: Any, rows: list[Row]) -> Row:
    """Sum each choice's prompt logprobs: vLLM takes one request for each choice."""
    from vllm import SamplingParams

    def run(pairs: list[tuple[list[int], list[int]]], *, read_cache: bool) -> Any:
        # With prompt logprobs vLLM ignores its prefix cache unless told otherwise, and is over twice as slow.
        # Nobody reads the tokens' text, so it is spared detokenising.
        params = SamplingParams(
            temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False, skip_reading_prefix_cache=not read_cache
        )
        return llm.generate([{"prompt_token_ids": prompt + choice} for prompt, choice in pairs], params, use_tqdm=False)

    tokenizer = llm.get_tokenizer()
    pairs = []
    for row in rows:
        prompt = tokenizer.encode(row["prompt"])
        pairs += [(prompt, tokenizer.encode(choice, add_special_tokens=False)) for choice in row["choices"]]
    outputs = run(pairs, read_cache=True)
    cached_tokens = sum(output.num_cached_tokens or 0 for output in outputs)

    # A cached position has no logits, and a choice's first logprob comes from the prompt's last position.
    # Where the hit reaches that far the score is garbage, so the choice goes again without the cache.
    spoilt = [i for i, (prompt, _) in enumerate(pairs) if (outputs[i].num_cached_tokens or 0) >= len(prompt)]
    if spoilt:
        for i, output in zip(spoilt, run([pairs[i] for i in spoilt], read_cache=False), strict=True):
            outputs[i] = output

    sums = (
        sum(top[token].logprob for token, top in zip(choice, output.prompt_logprobs[-len(choice) :], strict=True))
        for (_, choice), output in zip(pairs, outputs, strict=True)
    )
    scores = [[next(sums) for _ in row["choices"]] for row in rows]
    return {"scores": scores, "output_tokens": 0, "cached_tokens": cached_tokens}


def warm_up(llm: Any, workloads: list[Row]) -> None:
    """Take every timed path once, so that no compilation or first-call cost lands in a workload."""
    count = max(4, min(32, max(len(workload["rows"]) for workload in workloads) // 2))
    prompts = [f"{number}. " + "Count the boats in the harbour. " * (1 + number % 12) for number in range(count)]
    bodies = [
        {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 2 + number // 2}
        for number, prompt in enumerate(prompts)
    ]
    answer(llm, [{"body": body} for body in bodies])
    if any("choices" in workload["rows"][0] for workload in workloads):
        score(llm, [{"prompt": prompt, "choices": [" Three.", " None at all."]} for prompt in prompts[:4]])


def main() -> None:
    from vllm import LLM

    plan = json.loads(Path(sys.argv[1]).read_text("utf-8"))
    llm = LLM(**plan["settings"])
    report: Row = {"startup_s": time.time() - plan["launched_s"], "workloads": {}}
    warm_up(llm, plan["workloads"])
    for workload in plan["workloads"]:
        rows, runs = workload["rows"], []
        for _ in range(plan["repeats"]):
            if not llm.reset_prefix_cache():
                raise RuntimeError("vLLM did not empty its prefix cache")
            started = time.perf_counter()
            outcome = score(llm, rows) if "choices" in rows[0] else answer(llm, rows, workload["one_at_a_time"])
            runs.append(outcome | {"seconds": time.perf_counter() - started})
        report["workloads"][workload["name"]] = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
    Path(sys.argv[2]).write_text(json.dumps(report), "utf-8")


if __name__ == "__main__":
    main()
