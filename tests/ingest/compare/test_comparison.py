import tracemalloc

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.compare import pairing
from jetfarm.ingest.compare.comparison import compare
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.compare.tally import EmbeddingExample, Errors, Rows, ScoreExample, TextExample
from jetfarm.ingest.tables import text
from tests.ingest.compare.outputs import batch, embedded, generated, scored, write_both


@pytest.fixture
def compared(tmp_path):
    def compared(rows_a, rows_b, prefix=None, examples=5, **labels):
        return compare(*write_both(tmp_path, rows_a, rows_b), Labels(**labels), prefix=prefix, examples=examples)

    return compared


def test_texts_agree_part_fail_and_are_marked(compared):
    rows = [
        ("Paris", " Paris\n", " Paris\n"),
        ("Rome", "Rome", "Roma"),
        (7, "7", "eight"),
        ("yes", "Yes", "yes "),
        ("failed", None, "failed"),
        (None, "x" * 30 + "a" * 90, "x" * 30),
    ]
    report = compared(*([generated(row[side], label=row[0]) for row in rows] for side in (1, 2)), examples=3)
    assert (report.kind, report.rows, report.compared, report.agreeing, report.agreement) == ("run", 6, 5, 1, 0.2)
    assert (report.errors_a, report.errors_b) == (Errors(1, [5], "too long"), Errors())
    assert (report.shared_characters.mean, report.shared_share) == (33 / 4, (3 / 4 + 30 / 120) / 4)
    assert report.examples == [
        TextExample(3, 0, "7", "eight"),
        TextExample(4, 0, "Yes", "yes "),
        TextExample(6, 30, "x" * 20 + "a" * 60, "x" * 20),
    ]
    accuracy = report.accuracy
    assert (accuracy.rows, accuracy.a, accuracy.b) == (4, 0.75, 0.5)
    assert (accuracy.only_a, accuracy.only_b) == (Rows(2, [2, 3]), Rows(1, [4]))
    assert report.score_difference is None


def test_scores_are_compared_choice_by_choice(compared):
    a, b = [[-1, -2], [-1, -2], [-3, -2], [-1, -2]], [[-1, -2], [-1.5, -2], [-3, -6], None]
    report = compared(map(scored, a), map(scored, b))
    assert (report.compared, report.agreeing, report.errors_b.first_lines, report.accuracy) == (3, 2, [4], None)
    gap = report.score_difference
    assert (gap.mean, gap.p50, gap.largest, report.score_shift) == (0.75, 0, 4, -0.75)
    assert report.examples == [ScoreExample(3, 1, -2, -6, 1, 0), ScoreExample(2, 0, -1, -1.5, 0, 0)]


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        ({"label": 1}, {}),
        ({"label": 1.0}, {}),
        ({"label": "1"}, {}),
        ({"label": "no", "choices": [" yes", " no"]}, {}),
        ({"label": "0", "choices": [" 1", " 0"]}, {}),
        ({"label": 1, "choices": [" 1", " 0"]}, {"reading": "index"}),
        ({"label": False}, {"choices": [" true", " false"]}),
        ({"label": 0, "gold": " no", "options": ["yes", "no"]}, {"column": "gold", "choices_column": "options"}),
    ],
)
def test_a_label_gives_a_choices_index_or_text(inputs, labels, compared):
    accuracy = compared([scored([-1, -2], **inputs)], [scored([-2, -1], **inputs)], **labels).accuracy
    assert (accuracy.a, accuracy.b) == (0, 1)


def test_a_number_that_could_be_an_index_or_a_rating_must_be_settled(compared):
    inputs = {"label": 1, "choices": [" 1", " 2", " 3"]}
    rows = [scored([-1, -2, -3], **inputs)], [scored([-2, -1, -3], **inputs)]
    with pytest.raises(BadInput, match=r"line 1: The label 1 could be.*--label-is"):
        compared(*rows)
    assert [compared(*rows, reading=reading).accuracy.a for reading in ("text", "index")] == [1, 0]


def test_a_whole_float_label_is_its_integer_and_an_empty_one_does_not_count(compared):
    rows = [generated("3", label=3.0), generated("4", label=" ")]
    accuracy = compared(rows, rows).accuracy
    assert (accuracy.rows, accuracy.a) == (1, 1)


def test_the_best_choice_is_the_one_that_score_named_whatever_else_it_added(compared):
    extras = {"best": 1, "probabilities": [0.4, 0.6], "best_text": " no"}
    others = {"probabilities": [0.7, 0.3], "best_text": " yes"}
    report = compared([scored([-1, -2], label=1) | extras], [scored([-1, -2], label=1) | others])
    assert (report.agreeing, report.accuracy.a, report.accuracy.b) == (0, 1, 0)


def test_embeddings_are_compared_by_direction_and_their_labels_are_left_alone(compared):
    a, b = [[1, 2], [1, 2], [3, 4], [1, 0], [0, 0], [1, 1]], [[1, 2], [2, 4], [4, 3], [-1, 0], [1, 0], None]
    report = compared(*([embedded(vector, label="x") for vector in side] for side in (a, b)), examples=3)
    assert (report.kind, report.compared, report.agreeing, report.accuracy) == ("embed", 5, 1, None)
    assert report.cosine_distance.mean == pytest.approx(3.04 / 5)
    assert report.examples == [EmbeddingExample(4, 2), EmbeddingExample(5, 1), EmbeddingExample(3, pytest.approx(0.04))]


def test_an_input_column_named_embedding_does_not_make_an_output_of_embed(compared):
    assert compared([generated("x", embedding=[1])], [generated("x", embedding=[1])]).kind == "run"
    with pytest.raises(BadInput, match="differ in the input's column 'embedding'"):
        compared([generated("x", embedding=[1])], [generated("x", embedding=[2])])


def test_different_tool_calls_do_not_agree(compared):
    def calling(name):
        message = {"content": None, "tool_calls": [{"id": "x", "function": {"name": name, "arguments": "{}"}}]}
        return [{"custom_id": "a", "response": {"body": {"choices": [{"message": message}]}}}]

    assert [compared(calling("f"), calling(name)).agreeing for name in "fg"] == [1, 0]


def test_labels_may_be_in_one_file_only_or_be_left_out(compared):
    rows = [generated("x", id=1)], [generated("y", id=1, label="y")]
    assert compared(*rows).accuracy.b == 1
    assert compared(*rows, column="").accuracy is None


def test_each_files_prefix_is_found_and_an_earlier_one_can_be_named(compared):
    first = generated("same", id=1, error_rate=0)
    assert compared([first], [generated("other", "b_", **first)]).examples[0].b == "other"
    chained = [scored([-1], "s_", **first)], [scored([-2], "s_", **generated("changed", id=1))]
    assert compared(*chained).score_shift == -1
    assert compared(*chained, prefix="").examples[0].b == "changed"


def test_inputs_are_equal_by_value_and_not_by_spelling(compared):
    respelt = '{"best": 0, "error": null, "logprobs": [-1], "n": 1e2, "text": "é"}'
    assert compared([scored([-1], text="é", n=100)], ["", respelt]).agreeing == 1


def test_batch_lines_are_paired_by_their_custom_id(compared):
    unread = {"custom_id": None, "response": None, "error": {"code": "invalid_row", "message": "no JSON"}}
    completion = {"custom_id": "c", "response": {"body": {"choices": [{"text": "three"}]}}}
    a = [batch("a", "one"), unread, batch("b", "two", "ab"), batch("c", "three"), batch("d", "four")]
    b = [batch("d", status=503), unread, completion, batch("a", "one"), batch("b", "two", "ac")]
    report = compared(a, b)
    assert (report.kind, report.compared, report.agreeing) == ("batch", 3, 2)
    assert (report.errors_a, report.errors_b) == (Errors(1, [2], "no JSON"), Errors(2, [2, 5], "no JSON"))
    assert report.examples == [TextExample(3, 1, "ab", "ac")]


@pytest.mark.parametrize(("limit", "value"), [("WAITING_ROWS", 5), ("WAITING_BYTES", 500)])
def test_only_so_many_batch_lines_wait_for_their_match(limit, value, compared, monkeypatch):
    monkeypatch.setattr(pairing, limit, value)
    rows = [batch(str(number), "x") for number in range(20)]
    assert compared(rows, [rows[number ^ 1] for number in range(20)]).agreeing == 20
    with pytest.raises(BadInput, match="sort them"):
        compared(rows, rows[::-1])


def test_with_nothing_answered_there_is_no_share_to_give(compared):
    report = compared([scored(None, label="x")], [scored(None, label="x")])
    assert (report.compared, report.agreement, report.score_shift, report.accuracy) == (0, None, None, None)


TEXT, SCORES = generated("x", id=1), scored([-1, -2], id=1)
RERANKED = {"custom_id": "a", "response": {"body": {"results": [{"index": 0, "relevance_score": 1.0}]}}}
VECTORS = {"custom_id": "a", "response": {"body": {"data": [{"index": 0, "embedding": [1.0]}]}}}


@pytest.mark.parametrize(
    ("rows_a", "rows_b", "options", "words"),
    [
        ([TEXT], [], {}, "b.jsonl.* has no rows"),
        ([TEXT], [{"prompt": "x"}], {}, "b.jsonl, line 1: .*not their input"),
        ([TEXT], [SCORES], {}, "a.jsonl is a table from `run`, and .*b.jsonl is a table from `score`"),
        ([TEXT], [TEXT, "", TEXT], {}, "b.jsonl, line 3 has no match: .*a.jsonl ends after row 1"),
        ([TEXT, TEXT], [TEXT], {}, "a.jsonl, line 2 has no match"),
        ([TEXT, TEXT], [TEXT, generated("x", id=2)], {}, "line 2 differ in the input's column 'id'"),
        ([TEXT], [generated("x", name=1)], {}, "no input column in common"),
        ([TEXT, TEXT], [TEXT, '{"id": 1, "outp'], {}, "b.jsonl, line 2: The line is not a JSON object"),
        ([TEXT, SCORES], [TEXT, TEXT], {}, "a.jsonl, line 2: The row does not fit"),
        ([SCORES], [SCORES | {"logprobs": [-1, "x"]}], {}, r"b.jsonl, line 1: .*logprobs\[1\]"),
        ([SCORES], [SCORES | {"logprobs": [-1, float("nan")]}], {}, "b.jsonl, line 1: .*NaN"),
        ([SCORES], [SCORES | {"best": 2}], {}, "b.jsonl, line 1: The best choice is number 2"),
        ([SCORES], [scored([-1, -2, -3], id=1)], {}, "has 2 choices, and .* has 3"),
        ([embedded([1])], [embedded([1, 2])], {}, "has 1 dimensions, and .* has 2"),
        ([embedded([1])], [embedded([1])], {"column": "gold"}, "neither right nor wrong"),
        ([generated("x", id="1.0")], [generated("x", id="1")], {}, "differ in the input's column 'id'"),
        ([TEXT], [TEXT], {"column": "gold"}, "has the column 'gold'.*'id', 'output'"),
        ([TEXT], [TEXT], {"prefix": "b_"}, "no new columns with the prefix 'b_'. Pass one of: ''"),
        ([TEXT | {"label": ["x"]}], [TEXT], {}, "a.jsonl, line 1: The column 'label' holds no text"),
        ([SCORES], [SCORES | {"label": 2}], {}, "b.jsonl, line 1: The label 2 is no index from 0 to 1"),
        ([SCORES], [SCORES | {"label": 0.5}], {}, "The label 0.5 is no index"),
        ([SCORES | {"label": "no"}], [SCORES], {}, "does not list its choices. Pass the --choices"),
        ([SCORES | {"label": "no"}], [SCORES], {"choices": ["a", "b"]}, "'no' is not one of the row's choices"),
        ([SCORES | {"label": "no"}], [SCORES], {"choices": ["no"]}, "1 choices for 2 scores"),
        ([batch("a", "x")], [batch("b", "x")], {}, "a.jsonl, line 1: the other file lacks the custom_id 'a'"),
        ([batch("a", "x")] * 2, [batch("b", "x"), batch("c", "x")], {}, "line 2 has the same custom_id as line 1"),
        ([batch("a", "x")], [batch("a")], {}, "b.jsonl, line 1: The row does not fit Batch output"),
        ([RERANKED], [RERANKED], {}, "a.jsonl, line 1: The line holds a reranking, .* only generated text"),
        ([batch("a", "x")], [VECTORS], {}, "b.jsonl, line 1: The line holds embeddings, .* tables from `embed`"),
        ([batch("a", "x")], [batch("a", "x")], {"prefix": "b_"}, "--output-prefix does not apply"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_its_place(rows_a, rows_b, options, words, compared):
    with pytest.raises(BadInput, match=words):
        compared(rows_a, rows_b, **options)


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 4096)

    def peak_bytes(rows):
        a = (scored([-1, -2], label=number % 2) for number in range(rows))
        b = (scored([-2 - number / rows / 10, -1], label=number % 2) for number in range(rows))
        paths = write_both(tmp_path, a, b)
        tracemalloc.start()
        try:
            assert compare(*paths, Labels()).accuracy.only_b.count == rows // 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(200) + 20_000 > peak_bytes(2000)
