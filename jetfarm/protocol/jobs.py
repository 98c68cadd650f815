"""The job as a producer publishes it. Any bytes decode to a job or raise InvalidJob."""

import hashlib
import json
from typing import Annotated

import msgspec
from msgspec import Meta

from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import KINDS, Body, parse_body
from jetfarm.protocol.results import ObjectRef
from jetfarm.protocol.subjects import check_name

_JSON_START = frozenset(b"{ \t\r\n")  # none of these can begin a msgpack map
_sorted = msgspec.msgpack.Encoder(order="sorted", enc_hook=str)  # only subclasses of str reach the hook
_json_map = msgspec.json.Decoder(dict[str, object]).decode
_msgpack_map = msgspec.msgpack.Decoder(dict[str, object]).decode
_DEFAULTS = {kind: {field.name: field.default for field in msgspec.structs.fields(kind)} for kind in KINDS.values()}


class Job(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    v: int
    id: str
    kind: str
    body: object = None
    body_ref: ObjectRef | None = None
    run: str = ""
    deadline: Annotated[float, Meta(ge=0, le=1e11)] | None = None  # Unix seconds
    stream: bool = False
    session: str = ""  # jobs that share one go to the same worker, and to the same side of a split
    local_only: bool = False  # never to an outside provider
    requires: list[str] = []
    # Of any type, since a malformed context must not fail its job. Neither is part of the digest.
    traceparent: object = None
    tracestate: object = None


def decode_map(data: bytes) -> dict[str, object]:
    """A JSON object or a msgpack map."""
    data = data.removeprefix(b"\xef\xbb\xbf")
    is_json = bool(data) and data[0] in _JSON_START
    try:
        return _json_map(data) if is_json else _msgpack_map(data)
    except RecursionError:
        raise InvalidJob("The message is nested too deeply.") from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        if is_json and (lenient := decode_lenient_json(data)) is not None:
            return lenient
        raise InvalidJob(f"The message is not a msgpack map or a JSON object: {error}") from None


def decode_lenient_json(data: bytes) -> dict[str, object] | None:
    """Common writers emit NaN and halves of surrogate pairs. Reading those lets the field be refused by name."""
    try:
        fields = json.loads(data.decode())
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def identify(fields: dict[str, object]) -> tuple[str, str]:
    """The run and the id. Every version keeps these two, so that any job can be refused by a result."""
    run = fields.get("run")
    return (
        check_name("run", "" if run is None else run, limits.NAME_BYTES, may_be_empty=True),
        check_name("id", fields.get("id"), limits.NAME_BYTES),
    )


def parse_job(fields: dict[str, object]) -> Job:
    version = fields.get("v")
    if type(version) is not int or version != limits.VERSION:
        said = version if isinstance(version, int | None) else type(version).__name__
        raise InvalidJob(f"The job's `v` is {said}, and this farm speaks {limits.VERSION}.", "unsupported_version")
    try:
        job = msgspec.convert({name: value for name, value in fields.items() if value is not None}, Job)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidJob(f"Invalid job: {str(error)[: limits.ERROR_CHARS]}") from None
    if job.requires and (unknown := [name[:40] for name in job.requires if name not in Job.__struct_fields__]):
        raise InvalidJob(f"The job requires {', '.join(unknown[:8])}, unknown to this farm.", "unsupported_feature")
    if (job.body is None) == (job.body_ref is None):
        raise InvalidJob("A job needs either `body` or `body_ref`.")
    if job.session:
        check_name("session", job.session, limits.NAME_BYTES)
    if job.body_ref:
        check_name("body_ref name", job.body_ref.name, limits.NAME_BYTES)
    return job


def checked_body(model: str, kind: str, fields: object) -> tuple[Body, bytes]:
    """The typed body and its canonical encoding, which is the same however the producer spelled it."""
    if isinstance(fields, dict) and ("model" in fields or "stream" in fields):
        fields = dict(fields)
        if fields.pop("model", None) not in (None, model):
            raise InvalidJob(f"The body names another model than the job, which is for {model!r}.")
        if fields.pop("stream", None) not in (None, False):
            raise InvalidJob("`stream` belongs to the job, not to its body.")
    body = parse_body(kind, fields)
    try:
        encoded = _sorted.encode(_spelled_out(body, fields))
    except UnicodeError:
        raise InvalidJob("The body holds broken Unicode: half of a surrogate pair.") from None
    if len(encoded) > limits.BODY_BYTES:
        raise InvalidJob(f"The body is {len(encoded):,} bytes, and the limit is {limits.BODY_BYTES:,}.", "too_large")
    return body, encoded


def _spelled_out(body: Body, fields: object) -> dict[str, object]:
    """Without the fields at their defaults, so that a parameter added later leaves every digest as it was."""
    defaults = _DEFAULTS[type(body)]
    given = defaults.keys() & fields if isinstance(fields, dict) else defaults
    return {name: value for name in given if (value := getattr(body, name)) != defaults[name]}


def digest(model: str, kind: str, encoded_body: bytes) -> str:
    return hashlib.sha256(f"{model}\0{kind}\0".encode() + encoded_body).hexdigest()[:32]
