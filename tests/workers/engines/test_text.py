"""Text to tokens and back, on a byte-level tokenizer and on one in SentencePiece's style."""

import random

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from jetfarm.errors import InvalidJob
from jetfarm.protocol.bodies import ChatBody, CompletionBody, Message, ScoreBody
from jetfarm.workers.engines.detokenizer import Detokenizer, Vocabulary
from jetfarm.workers.engines.encoder import PIECE_CHARS, Encoder
from jetfarm.workers.engines.prompts import Bounds, PromptBuilder
from tests.workers.engines.tiny import tiny_tokenizer

WORDS = [
    "the",
    " the",
    " foot",
    "ball",
    " a",
    "b",
    " ",
    "  ",
    "\n",
    "🙂",
    "漢",
    ".",
    " ab",
    "<|start|>",
    "<|end|>",
    "<m>",
]


def sentencepiece():
    merges = [("a", "b"), ("▁", "ab"), ("▁", "a"), ("t", "h"), ("th", "e"), ("▁", "the"), ("e", "▁a"), ("▁", "▁")]
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abthefol.", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(
        ["<s>", "<|start|>", AddedToken("<|end|>", rstrip=True), AddedToken("<m>", lstrip=True)]
    )
    return tokenizer


@pytest.fixture(params=[sentencepiece, lambda: tiny_tokenizer().backend_tokenizer], ids=["sentencepiece", "bytes"])
def tokenizer(request):
    return request.param()


def texts(count, words=WORDS):
    rng = random.Random(0)
    return ["".join(rng.choices(words, k=rng.randrange(1, 80))) for _ in range(count)]


def test_remembered_parts_give_the_tokenizers_own_tokens(tokenizer):
    encoder = Encoder(tokenizer)
    for text in texts(300) * 2:
        assert encoder.opening + encoder.encode("t", text) == tokenizer.encode(text).ids


def test_continuations_equal_those_of_the_whole_text(tokenizer):
    encoder = Encoder(tokenizer)
    for context in texts(300):
        own = encoder.encode("t", context)
        expected = [tokenizer.encode(context + word, add_special_tokens=False).ids[len(own) :] for word in WORDS]
        assert list(encoder.continuations(context, own, WORDS)) == expected


@pytest.mark.parametrize("words", [WORDS[9:], list("今天气很好。"), list("0123456789"), ["a"]])
def test_a_long_context_without_spaces_is_not_tokenised_again_for_each_choice(tokenizer, words, monkeypatch):
    encoder, context = Encoder(tokenizer), "".join(random.Random(0).choices(words, k=50_000))
    own, lengths, encode_each = encoder.encode("t", context), [], encoder._encode_each
    monkeypatch.setattr(encoder, "_encode_each", lambda texts: lengths.extend(map(len, texts)) or encode_each(texts))
    expected = [tokenizer.encode(context + word, add_special_tokens=False).ids[len(own) :] for word in WORDS]
    assert list(encoder.continuations(context, own, WORDS)) == expected
    assert max(lengths) < 5000


def test_a_run_of_invalid_bytes_is_released_and_costs_no_more_as_it_grows(tokenizer):
    vocabulary = Vocabulary(tokenizer)
    *start, last = tokenizer.encode("a龘", add_special_tokens=False).ids
    invalid, detokenizer = [*start[:-2], *[last] * 200], Detokenizer(vocabulary, opening=True)
    tokens = [*invalid, *tokenizer.encode("b龘", add_special_tokens=False).ids]
    text = "".join(map(detokenizer.add, invalid))
    assert len(detokenizer._tokens) <= 16
    assert text + "".join(map(detokenizer.add, tokens[len(invalid) :])) == tokenizer.decode(tokens)


def test_text_released_token_by_token_equals_the_decoded_text(tokenizer):
    vocabulary = Vocabulary(tokenizer)
    for text in texts(300):
        tokens = tokenizer.encode("b" + text, add_special_tokens=False).ids
        detokenizer = Detokenizer(vocabulary, opening=True)
        assert "".join(map(detokenizer.add, tokens)) == tokenizer.decode(tokens)


def test_text_made_in_bulk_equals_text_released_token_by_token(tokenizer):
    vocabulary, rng = Vocabulary(tokenizer), random.Random(0)
    for number, text in enumerate(texts(200)):
        tokens = [token for token in tokenizer.encode(text).ids if rng.random() < 0.9]  # which breaks some characters
        one, other = (Detokenizer(vocabulary, opening=number % 2) for _ in range(2))
        assert one.add_all(tokens[:9]) + one.add_all(tokens[9:]) == "".join(map(other.add, tokens))


def test_a_completion_keeps_the_space_before_its_first_word(tokenizer):
    assert Detokenizer(Vocabulary(tokenizer)).add(tokenizer.encode("b the").ids[-1]) == " the"


def test_text_ends_at_the_first_stop_string_to_be_completed(tokenizer):
    vocabulary, stops = Vocabulary(tokenizer), ["bb a", "🙂漢", "e th", "ll."]
    for text in texts(300, WORDS[:-3]):
        tokens = tokenizer.encode("b" + text, add_special_tokens=False).ids
        detokenizer, released = Detokenizer(vocabulary, stops, opening=True), ""
        for count, token in enumerate(tokens, 1):
            released += detokenizer.add(token)
            whole = tokenizer.decode(tokens[:count])
            found = [whole.index(stop) for stop in stops if stop in whole]
            assert detokenizer.stopped == bool(found)
            if found:
                break
        assert released + detokenizer.finish() == (whole[: min(found)] if found else whole)


def builder(tokenizer=None, context_tokens=20):
    return PromptBuilder(tokenizer or tiny_tokenizer(), Bounds(400, context_tokens, "tiny"))


def test_truncate_cuts_the_middle():
    body = CompletionBody(prompt=list(range(100)), max_tokens=15, truncate=True)
    assert builder().generation("t", body).tokens == [0, 1, 97, 98, 99]


def test_a_huge_prompt_is_truncated_without_being_read_whole(monkeypatch):
    tokenizer, read, encode_each = tiny_tokenizer(), [], Encoder._encode_each
    monkeypatch.setattr(Encoder, "_encode_each", lambda self, texts: read.extend(texts) or encode_each(self, texts))
    text = "123" + "0" * 16_000_000 + "789"
    prompt = builder(tokenizer).generation("t", CompletionBody(prompt=text, max_tokens=12, truncate=True))
    assert tokenizer.decode(prompt.tokens) == "12300789"
    scored = builder(tokenizer, 9).scoring("t", ScoreBody(prompt=text, choices=["5"], truncate=True))
    assert tokenizer.decode([*scored.context, *scored.choices[0]]) == "123007895"
    assert sum(map(len, read)) < 5 * PIECE_CHARS


@pytest.mark.parametrize(
    ("template", "words"), [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "alternate")]
)
def test_a_missing_or_refusing_chat_template_fails_the_job(template, words):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(InvalidJob, match=words):
        builder(tokenizer).generation("t", ChatBody(messages=[Message("user", "Hello")]))


def test_a_chat_is_scored_after_one_bos_with_the_space_that_its_template_puts_before_an_answer():
    turn = "{% if m.role == 'user' %}<|start|>{{ m.content }}.{% else %} {{ m.content }}{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece(), chat_template="<s>{% for m in messages %}" + turn + "{% endfor %}"
    )
    scored = builder(tokenizer).scoring("t", ScoreBody(messages=[Message("user", "a")], choices=["the", " ab"]))
    pieces = [tokenizer.convert_ids_to_tokens(list(each)) for each in (scored.context, *scored.choices)]
    assert pieces == [["<s>", "<|start|>", "a", "."], ["▁the"], ["▁ab"]]


def test_a_choice_never_changes_a_chats_prompt_nor_loses_its_own_start():
    tokenizer, chat = tiny_tokenizer(), [Message("user", "foot")]
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    scored = builder(tokenizer).scoring("t", ScoreBody(messages=chat, choices=["ball is", " is"]))
    assert scored.context == builder(tokenizer).generation("t", ChatBody(messages=chat)).tokens
    assert [tokenizer.decode(list(each)) for each in scored.choices] == ["ball is", " is"]


def test_an_empty_prompt_needs_a_start_or_end_token():
    tokenizer = tiny_tokenizer()
    assert builder(tokenizer).generation("t", CompletionBody(prompt="")).tokens == [tokenizer.bos_token_id]
    tokenizer.bos_token = tokenizer.eos_token = None
    with pytest.raises(InvalidJob, match="empty"):
        builder(tokenizer).generation("t", CompletionBody(prompt=""))


def test_a_lone_surrogate_fails_the_job():
    with pytest.raises(InvalidJob, match="not valid Unicode"):
        builder().generation("t", CompletionBody(prompt="a\ud800"))
    with pytest.raises(InvalidJob, match="not valid Unicode"):
        builder().scoring("t", ScoreBody(prompt="a", choices=["\ud800"]))
