"""Rows as `run` and `score` write them."""

import json


def generated(text, prefix="", **inputs):
    new = {"output": text, "finish_reason": "stop", "prompt_tokens": 1, "completion_tokens": 1}
    return _row(inputs, prefix, new | {"error": "too long" if text is None else None})


def scored(scores, prefix="", **inputs):
    best = scores and scores.index(max(scores))
    return _row(inputs, prefix, {"logprobs": scores, "best": best, "error": None if scores else "too long"})


def embedded(vector, **inputs):
    return _row(inputs, "", {"embedding": vector, "error": None if vector else "too long"})


def batch(custom_id, *texts, status=200):
    choices = [{"index": index, "message": {"content": text}} for index, text in enumerate(texts)]
    body = {"choices": choices} if status == 200 else {"error": {"message": "overloaded"}}
    return {"custom_id": custom_id, "response": {"status_code": status, "body": body}, "error": None}


def write_both(folder, rows_a, rows_b):
    """A row that is text is written as it stands."""
    paths = (folder / "a.jsonl", folder / "b.jsonl")
    for path, rows in zip(paths, (rows_a, rows_b), strict=True):
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return paths


def _row(inputs, prefix, new):
    return inputs | {prefix + name: value for name, value in new.items()}
