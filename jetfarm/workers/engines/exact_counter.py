"""Counts a job's tokens by building its prompt, as a local engine does."""

from collections.abc import Sequence
from typing import Any

import transformers

from jetfarm.protocol import limits
from jetfarm.protocol.bodies import Body, EmbedBody, Message, RerankBody, ScoreBody
from jetfarm.workers.engines.counting import Count
from jetfarm.workers.engines.encoder import PIECE_CHARS
from jetfarm.workers.engines.prompts import Bounds, PromptBuilder
from jetfarm.workers.engines.torch.embedding import families
from jetfarm.workers.engines.torch.model_files import ModelFiles


class ExactCounter:
    def __init__(self, source: str, encodes: bool, context_tokens: int | None) -> None:
        self._files = files = ModelFiles(source, needs_weights=False)
        config = files.read(transformers.AutoConfig.from_pretrained, trust_remote_code=False).get_text_config()
        self.context_tokens: int | None
        if encodes and families.encodes(files):
            recipe = families.recipe_of(files)
            self._tokenizer, own_context = families.load_reader(files, recipe, config)
            self._prefix, self.context_tokens = recipe.prompt, context_tokens or own_context
        else:
            self._tokenizer = files.load_tokenizer()
            self._prefix, self.context_tokens = "", context_tokens or _context_tokens(config)
        vocabulary_size = getattr(config, "vocab_size", None) or len(self._tokenizer)
        bounds = Bounds(vocabulary_size, self.context_tokens or limits.TOKEN_COUNT, "the model")
        self._builder = PromptBuilder(self._tokenizer, bounds)

    def sort(self) -> str:
        return families.sort_of_model(self._files)

    def count(self, body: Body) -> Count:
        if isinstance(body, EmbedBody):
            return Count(sum(map(len, self._builder.embedding("", body, self._prefix))), 0)
        if isinstance(body, RerankBody):
            return Count(sum(len(pair.tokens) for pair in self._builder.reranking("", body, self._prefix)), 0)
        if isinstance(body, ScoreBody):
            scored = self._builder.scoring("", body)
            return Count(len(scored.context) + sum(map(len, scored.choices)), 0, scored.context)
        prompt = self._builder.generation("", body)
        bounded = body.token_limit is not None or self.context_tokens
        return Count(len(prompt.tokens), prompt.max_tokens * body.n if bounded else None, prompt.tokens)

    def tokens_in(self, text: str) -> int:
        data = text.encode(errors="replace").decode()
        pieces = (data[start : start + PIECE_CHARS] for start in range(0, len(data), PIECE_CHARS))
        return sum(len(self._tokenizer.backend_tokenizer.encode(piece).ids) for piece in pieces)

    def added_tokens(self, chat: Sequence[Message]) -> int:
        blank = [Message("user" if message.role == "tool" else message.role, "x") for message in chat]
        return self.tokens_in(self._builder.render(blank) if chat else self._prefix)

    def render(self, chat: Sequence[Message]) -> str:
        return self._builder.render(chat)


def _context_tokens(config: Any) -> int | None:
    rotation = getattr(config, "rope_parameters", None) or {}
    if rotation.get("rope_type") == "longrope":  # which the torch engine cuts to its original length
        return int(rotation["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)
