"""Any bytes give a job or a clear refusal. The properties are seeded, so every run tries the same cases."""

import json

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetfarm.errors import InvalidJob
from jetfarm.protocol import jobs
from jetfarm.protocol.bodies import KINDS
from jetfarm.protocol.money import Price, Usage, money_text
from jetfarm.protocol.subjects import Subjects, escape, job_key, key_of_result, unescape

seeded = settings(derandomize=True, database=None, max_examples=1000, deadline=None)

BODIES = {
    "chat": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "logit_bias": {"7": 1}, "stop": ["a"]},
    "completion": {"prompt": [1, 2], "logprobs": 2, "metadata": {"a": "b"}},
    "score": {"prompt": "Hi", "choices": ["a", "b"]},
    "rerank": {"query": "Hi", "documents": ["a", ""]},
}
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(), st.text(max_size=8), st.binary(max_size=4)
)
odd = st.builds(msgpack.ExtType, st.integers(0, 127), st.binary(max_size=4)) | st.just(msgpack.Timestamp(2**40))
values = st.recursive(
    scalars | odd, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(scalars, inner, max_size=3), max_leaves=6
)


def valid(kind):
    return {"v": 1, "id": "a", "kind": kind, "body": dict(BODIES[kind])}


def decode(data):
    fields = jobs.decode_map(data)
    jobs.identify(fields)
    job = jobs.parse_job(fields)
    return jobs.checked_body("m", job.kind, job.body)


def check_job_or_refusal(data):
    try:
        body, encoded = decode(data)
    except InvalidJob as refusal:
        reason = str(refusal).encode()  # it must fit in a result
    else:
        # What the dispatcher passes on, a worker reads as the same job.
        kind = next(name for name, body_type in KINDS.items() if isinstance(body, body_type))
        assert jobs.checked_body("m", kind, jobs.decode_map(encoded)) == (body, encoded)
        return
    assert 10 < len(reason) < 5000


@seeded
@given(st.binary(max_size=64))
def test_any_bytes(data):
    check_job_or_refusal(data)


@seeded
@given(
    st.sampled_from(list(BODIES)),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=3)), max_size=3),
)
def test_a_valid_job_with_bytes_changed(kind, as_json, changes):
    data = bytearray(json.dumps(valid(kind)).encode() if as_json else msgpack.packb(valid(kind)))
    for place, replacement in changes:
        data[place : place + 1] = replacement
    check_job_or_refusal(bytes(data))


@seeded
@given(st.sampled_from(list(BODIES)), st.data())
def test_a_valid_job_with_any_value_in_any_field(kind, data):
    job = valid(kind)
    place, names = data.draw(
        st.sampled_from([(job, jobs.Job.__struct_fields__), (job["body"], KINDS[kind].__struct_fields__)])
    )
    place[data.draw(st.sampled_from([*names, "model", "stream"]) | scalars)] = data.draw(values)
    check_job_or_refusal(msgpack.packb(job))


@pytest.mark.parametrize("data", [b"\x81\xa1a" + b"\x91" * 10**6, b'{"a":' * 10**5, b"\x81\xa1a\xdd\xff\xff\xff\xff"])
def test_deep_or_boastful_input_is_refused(data):
    with pytest.raises(InvalidJob):
        decode(data)


@pytest.mark.parametrize("given", [{}, {"prompt": "", "messages": BODIES["chat"]["messages"]}], ids=["neither", "both"])
def test_a_score_has_either_a_prompt_or_messages(given):
    with pytest.raises(InvalidJob, match="either `prompt` or `messages`"):
        jobs.checked_body("m", "score", {"choices": ["a"], **given})


def test_the_digest_ignores_spelling_but_not_meaning():
    def digest(**body):
        return jobs.digest("m", "completion", jobs.checked_body("m", "completion", body)[1])

    plain = digest(prompt="x", top_p=0.5)
    assert plain == digest(top_p=0.5, temperature=1, stop=None, model="m", prompt="x")
    assert plain != digest(prompt="x", top_p=0.6)
    assert plain == "4eaa0168cad890da2b3920d42738e549"  # stored results hold these, so they may never change


@seeded
@given(st.text(min_size=1, max_size=20))
def test_any_name_is_one_subject_token_and_comes_back(name):
    assert escape(name).replace("_", "").replace("-", "0").encode().isalnum()
    assert unescape(escape(name)) == name


def test_keys_and_subjects_are_as_documented():
    key = job_key("acme", "nightly", "row-1")
    assert key == "337aaeb4770ed9469f70e95f84c45a3dc26cda7c3eb94451"
    assert key_of_result(Subjects().result("acme", key)) == key


def test_a_cost_is_rounded_once_and_printed_exactly():
    assert Price(400_000, 100_000, 500_000).cost_nanos(Usage(2, 1, 2)) == 2  # 1.5 nanos; 0.4, 0.1 and 1.0 apart
    assert [money_text(nanos) for nanos in (0, 1, 1_500_000, 10**10)] == ["0", "0.000000001", "0.0015", "10"]
