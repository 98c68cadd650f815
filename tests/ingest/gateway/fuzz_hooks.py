"""Schemathesis sets many parameters at once, and one is nearly always refused. This lets more get to a worker."""

import random

import schemathesis


@schemathesis.hook
def map_case(context, case):
    if isinstance(case.body, dict) and "model" in case.body:
        chance = random.Random(ascii(case.body))
        if chance.random() < 0.75:
            needed = ("model", "messages", "prompt", "input")
            case.body = {name: value for name, value in case.body.items() if name in needed or chance.random() < 0.2}
            if "messages" in case.body and chance.random() < 0.75:
                case.body["messages"] = [{"role": "user", "content": str(case.body["messages"])[:200]}]
            for header in ("Last-Event-ID", "Idempotency-Key"):
                (case.headers or {}).pop(header, None)
    return case
