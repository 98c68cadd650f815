"""Names on the broker. Users' text reaches a subject only escaped or hashed."""

import hashlib
import re
from functools import lru_cache

import msgspec

from jetfarm.errors import BadInput, InvalidJob
from jetfarm.protocol import limits

PRIORITIES = ("interactive", "standard", "bulk")  # most urgent first
DEFAULT_PREFIX = "jetfarm"
DEFAULT_TENANT = "default"
NO_MODEL = "-"  # where a lane is needed and no model is meant
RUN_HASH_CHARS = 16

_UNSAFE = re.compile(rb"[^A-Za-z0-9-]")
_ESCAPE = re.compile(rb"_([0-9A-F]{2})")
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def check_name(what: str, name: object, most_bytes: int, *, may_be_empty: bool = False) -> str:
    """A name is bounded text with no control characters, so that a database or a terminal can hold it."""
    if type(name) is str and 0 < len(name) <= most_bytes and name.isascii() and name.isprintable():
        return name
    if not isinstance(name, str):
        raise InvalidJob(f"The {what} must be text, not {type(name).__name__}.")
    if not name and not may_be_empty:
        raise InvalidJob(f"The {what} is empty.")
    if _FORBIDDEN.search(name):
        raise InvalidJob(f"The {what} {name[:40]!r} holds a control character or broken Unicode.")
    if (size := len(name.encode())) > most_bytes:
        raise InvalidJob(f"The {what} {name[:40]!r}... is {size:,} bytes, and the limit is {most_bytes}.")
    return str(name)  # a subclass, such as numpy's, could not be encoded


@lru_cache(maxsize=4096)
def escape(name: str) -> str:
    """One subject token: every UTF-8 byte outside `A-Za-z0-9-` becomes `_XX`."""
    return _UNSAFE.sub(lambda match: b"_%02X" % match[0][0], name.encode()).decode()


def unescape(token: str) -> str:
    """The inverse of `escape`. Other spellings are refused, or one name would have two queues."""
    name = _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), token.encode()).decode(errors="replace")
    if escape(name) != token:
        raise InvalidJob(f"The subject's token {token[:80]!r} is not escaped: write {escape(name)[:240]!r}.")
    return name


def short_hash(*parts: str, chars: int = 32) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:chars]


@lru_cache(maxsize=1024)
def run_hash(tenant: str, run: str) -> str:
    return short_hash(tenant, run, chars=RUN_HASH_CHARS)


@lru_cache(maxsize=4096)
def id_hash(tenant: str, job_id: str) -> str:
    """Stands for the jobs of that id in any run."""
    return short_hash(tenant, job_id)


def job_key(tenant: str, run: str, job_id: str) -> str:
    """48 hex digits. The run's hash leads, so that a key alone gives its result's subject."""
    return run_hash(tenant, run) + short_hash(tenant, run, job_id)


class Lane(msgspec.Struct, frozen=True, order=True, cache_hash=True):
    """One queue: the jobs that share a subject."""

    priority: str
    model: str
    tenant: str

    def __post_init__(self) -> None:
        if self.priority not in PRIORITIES:
            raise InvalidJob(f"The priority {self.priority!r} is not one of: {', '.join(PRIORITIES)}.")
        check_name("model", self.model, limits.MODEL_BYTES)
        check_name("tenant", self.tenant, limits.TENANT_BYTES)

    @property
    def tokens(self) -> str:
        return f"{self.priority}.{escape(self.model)}.{escape(self.tenant)}"

    @classmethod
    def of_subject(cls, subject: str) -> "Lane":
        priority, model, tenant = subject.split(".")[-3:]
        return cls(priority, unescape(model), unescape(tenant))


class Subjects:
    """Every subject and stream name of one farm."""

    def __init__(self, prefix: str = DEFAULT_PREFIX) -> None:
        if not re.fullmatch(rf"[A-Za-z0-9-]{{1,{limits.PREFIX_CHARS}}}", prefix):
            raise BadInput(f"The prefix {prefix!r} must be 1 to {limits.PREFIX_CHARS} letters, digits or hyphens.")
        self.prefix = prefix
        self.jobs_stream = f"{prefix}_JOBS"
        self.results_stream = f"{prefix}_RESULTS"
        self.tokens_stream = f"{prefix}_TOKENS"
        self.cancels_stream = f"{prefix}_CANCELS"
        self.cursors_stream = f"{prefix}_CURSORS"
        self.dead_stream = f"{prefix}_DEAD"
        self.receipts_stream = f"{prefix}_RECEIPTS"
        self.cache_stream = f"{prefix}_CACHE"
        self.files_stream = f"{prefix}_FILES"
        self.records_stream = f"{prefix}_RECORDS"
        self.limits_stream = f"{prefix}_LIMITS"
        self.horizon = f"{prefix}.horizon"
        self.dispatchers = f"{prefix}.dispatchers"
        self.leases = f"{prefix}.leases"
        self.roll_call = f"{prefix}.rollcall"
        self.status = f"{prefix}.status"

    def under(self, *tokens: str) -> str:
        return ".".join((self.prefix, *tokens))

    def job(self, lane: Lane) -> str:
        return f"{self.prefix}.jobs.{lane.tokens}"

    def lane(self, subject: str) -> Lane:
        """The inverse of `job`. Raises InvalidJob."""
        if subject.count(".") != 4 or not subject.startswith(f"{self.prefix}.jobs."):
            raise InvalidJob(f"{subject[:200]!r} is not a job's subject.")
        return Lane.of_subject(subject)

    def wake(self, lane: Lane) -> str:
        return f"{self.prefix}.wake.{lane.tokens}"

    def why(self, lane: Lane) -> str:
        return f"{self.prefix}.why.{lane.tokens}"

    def about(self, lane: Lane) -> str:
        return f"{self.prefix}.about.{lane.tokens}"

    def result(self, tenant: str, key: str) -> str:
        return self._by_run("results", tenant, key)

    def done(self, tenant: str, key: str) -> str:
        """Where the server announces a result as it stores it."""
        return self._by_run("done", tenant, key)

    def results(self, tenant: str, run: str | None) -> str:
        """A filter for one run's results, or for all of a tenant's."""
        return self.under("results", escape(tenant), "*" if run is None else run_hash(tenant, run), "*")

    def log(self, tenant: str, key: str) -> str:
        return f"{self.prefix}.log.{escape(tenant)}.{key}"

    def tokens(self, tenant: str, key: str) -> str:
        """The job's reply subject. It is derived, or a producer could make a worker publish anywhere."""
        return f"{self.prefix}.tokens.{escape(tenant)}.{key}"

    def cancel(self, tenant: str, target: str) -> str:
        return f"{self.prefix}.cancel.{escape(tenant)}.{target}"

    def cursor(self, tenant: str, run: str | None, name: str) -> str:
        return self.under("cursor", escape(tenant), short_hash("all" if run is None else f"run:{run}", name))

    def receipt(self, tenant: str, name: str) -> str:
        return f"{self.prefix}.receipt.{escape(tenant)}.{name}"

    def cached(self, tenant: str, digest: str) -> str:
        return f"{self.prefix}.cached.{escape(tenant)}.{digest}"

    def account(self, tenant: str) -> str:
        return self.under("limit.account", escape(tenant))

    def minute(self, tenant: str) -> str:
        return self.under("limit.minute", escape(tenant))

    def opening(self, tenant: str) -> str:
        """Where a dispatcher asks the ledger to open an account."""
        return self.under("opening", escape(tenant))

    def dead(self, tenant: str | None) -> str:
        return self.under("dead", "_unknown" if tenant is None else escape(tenant))

    def inbox(self, tenant: str | None) -> str:
        """Replies stay under the tenant's own subjects. No escaped name can spell `_roles`."""
        return self.under("inbox", "_roles" if tenant is None else escape(tenant))

    def batches(self, worker: str) -> str:
        return self.under("batches", worker)

    def holdings(self, worker: str) -> str:
        return self.under("holdings", worker)

    def prefill(self, worker: str) -> str:
        return self.under("prefill", worker)

    def bucket_request(self, tenant: str) -> str:
        return self.under("bucket", escape(tenant))

    def bucket(self, tenant: str) -> str:
        # Hashed, since it names a folder, and some file systems ignore case.
        return f"{self.prefix}_{short_hash(tenant)}"

    def _by_run(self, topic: str, tenant: str, key: str) -> str:
        return f"{self.prefix}.{topic}.{escape(tenant)}.{key[:RUN_HASH_CHARS]}.{key[RUN_HASH_CHARS:]}"


def tenant_of(subject: str) -> str:
    """The tenant that a subject's last token names. Raises InvalidJob."""
    return check_name("tenant", unescape(subject.rpartition(".")[2]), limits.TENANT_BYTES)


def key_of_result(subject: str) -> str:
    return "".join(subject.split(".")[-2:])
