"""A query and a document as the one sequence that a cross-encoder reads."""

from typing import Any, NamedTuple


class Pair(NamedTuple):
    tokens: list[int]
    types: bytes  # for each token, which of the model's token types it has


class PairTemplate:
    """Learns from one of transformers' tokenizers what it puts around two texts, so a query is tokenised only once."""

    def __init__(self, tokenizer: Any) -> None:
        probe = tokenizer.backend_tokenizer.encode("a", "a")
        types = bytes(probe.type_ids if "token_type_ids" in tokenizer.model_input_names else len(probe.ids))
        first, second = ([at for at, text in enumerate(probe.sequence_ids) if text == each] for each in (0, 1))
        gaps = slice(first[0]), slice(first[-1] + 1, second[0]), slice(second[-1] + 1, None)
        self._opening, self._middle, self._closing = (Pair(probe.ids[gap], types[gap]) for gap in gaps)
        self._query_type, self._document_type = bytes([types[first[0]]]), bytes([types[second[0]]])
        self._cuts_start = tokenizer.truncation_side == "left"
        self.added_tokens = len(probe.ids) - len(first) - len(second)

    def join(self, query: list[int], document: list[int], limit: int) -> Pair:
        """Cut to `limit` as sentence-transformers cuts: the longer text first, until both have half of the room."""
        room = limit - self.added_tokens
        if len(query) + len(document) > room:
            kept = min(len(query), len(document), room // 2)
            query_tokens = kept if len(query) <= len(document) else room - kept
            query, document = self._cut(query, query_tokens), self._cut(document, room - query_tokens)
        opening, middle, closing = self._opening, self._middle, self._closing
        query_types, document_types = self._query_type * len(query), self._document_type * len(document)
        return Pair(
            opening.tokens + query + middle.tokens + document + closing.tokens,
            opening.types + query_types + middle.types + document_types + closing.types,
        )

    def _cut(self, tokens: list[int], count: int) -> list[int]:
        return tokens[len(tokens) - count :] if self._cuts_start else tokens[:count]
