"""Drives an engine as the worker does, and asks plain transformers the same questions."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
import transformers

from jetfarm.protocol.bodies import parse_body
from jetfarm.protocol.results import Choice, Chunk, Echo, ToolCall
from jetfarm.workers.engines.interface import Engine, Output, Request

_ids = itertools.count()


def request(
    *, tenant: str = "t", priority: int = 1, stream: bool = False, resume: Sequence[Choice] = (), **body: Any
) -> Request:
    """A job whose kind follows from its fields. Generation is greedy unless told otherwise."""
    kinds = {"choices": "score", "input": "embed", "query": "rerank", "messages": "chat", "prompt": "completion"}
    kind = next(kind for name, kind in kinds.items() if name in body)
    defaults = {} if kind in ("score", "embed", "rerank") else {"temperature": 0}
    return Request(next(_ids), tenant, priority, parse_body(kind, defaults | body), stream, resume)


def join(chunks: Sequence[Chunk], index: int = 0) -> Choice:
    choice = Choice(index, "", [])
    for chunk in (chunk for chunk in chunks if chunk.index == index):
        assert choice.finish_reason is None
        assert chunk.offset == len(choice.token_ids)
        choice.text += chunk.text
        for piece in chunk.tool_calls:
            if piece.id:
                assert piece.index == len(choice.tool_calls)
                choice.tool_calls.append(piece)
            else:
                begun = choice.tool_calls.pop()
                choice.tool_calls.append(ToolCall(piece.index, begun.id, begun.name, begun.arguments + piece.arguments))
        choice.token_ids += chunk.token_ids
        choice.finish_reason = chunk.finish_reason
        if chunk.echo:
            assert (index, chunk.offset, choice.echo) == (0, 0, None)
            choice.echo = chunk.echo
        if chunk.logprobs is not None:
            choice.logprobs = (choice.logprobs or []) + chunk.logprobs
    return choice


@dataclass
class Reply:
    outputs: list[Output] = field(default_factory=list)

    @property
    def last(self) -> Output:
        return self.outputs[-1]

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for output in self.outputs for chunk in output.chunks]

    @property
    def choice(self) -> Choice:
        assert self.last.error is None
        assert not self.last.returned
        return join(self.chunks)


async def collect(engine: Engine, requests: Sequence[Request], earlier: Sequence[Output] = ()) -> list[Reply]:
    replies = {request.id: Reply() for request in requests}
    unfinished, outputs = set(replies), earlier
    while True:
        for output in outputs:
            assert output.request_id in unfinished
            replies[output.request_id].outputs.append(output)
            if output.done:
                unfinished.remove(output.request_id)
        if not unfinished:
            return list(replies.values())
        outputs = await engine.outputs()


async def run(engine: Engine, *requests: Request) -> list[Reply]:
    engine.submit(requests)
    return await collect(engine, requests)


async def ask(engine: Engine, **fields: Any) -> Reply:
    return (await run(engine, request(**fields)))[0]


class Reference:
    """Plain transformers in float32, one sequence at a time."""

    def __init__(self, model: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False)

    @torch.inference_mode()
    def logits(self, prompt: list[int], tokens: list[int]) -> torch.Tensor:
        """The logits behind each of the tokens."""
        return self.model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]

    def logprobs(self, prompt: list[int], tokens: list[int]) -> list[float]:
        return self.logits(prompt, tokens).log_softmax(-1)[range(len(tokens)), tokens].tolist()

    def check_greedy(self, prompt: list[int], choice: Choice) -> None:
        """Each token is the one that transformers would take there, so the whole answer is its greedy answer."""
        logprobs = self.logits(prompt, choice.token_ids).log_softmax(-1)
        chosen = logprobs[range(len(logprobs)), choice.token_ids]
        assert (logprobs.max(-1).values - chosen).max() < 1e-4  # near-ties aside
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(chosen.tolist(), abs=1e-3)

    def check_echo(self, prompt: list[int], echo: Echo, alternatives: int) -> None:
        """An entry for each token. All but the first have transformers' logprob, and its likeliest tokens."""
        first, *rest = echo.logprobs
        assert [entry.token_id for entry in echo.logprobs] == prompt
        assert (first.logprob, first.top) == (0, [])
        if rest:
            logprobs = self.logits(prompt[:1], prompt[1:]).log_softmax(-1)
            listed = [[entry, *entry.top] for entry in rest]
            theirs = logprobs.gather(1, torch.tensor([[each.token_id for each in row] for row in listed]))
            ours = torch.tensor([[each.logprob for each in row] for row in listed])
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
            torch.testing.assert_close(ours[:, 1:], logprobs.topk(alternatives).values, atol=1e-3, rtol=0)
