"""What dispatchers and workers say to each other."""

from typing import Literal

import msgspec

from jetfarm.protocol import limits
from jetfarm.protocol.money import Price
from jetfarm.protocol.results import ObjectRef
from jetfarm.protocol.traces import Trace

LeaseState = Literal["serving", "paused", "draining", "stopped", "failed"]
Role = Literal["both", "prefill", "decode"]
Pairing = tuple[str, str, str]


class Ticket(msgspec.Struct, kw_only=True):
    """An admitted job, with the delivery that its holder must keep alive and at last acknowledge."""

    key: str
    id: str
    run: str
    tenant: str
    model: str
    priority: str
    kind: str = ""
    digest: str = ""  # empty for a job too broken to have one
    stream: bool = False
    deadline: float | None = None
    seq: int  # in JOBS
    queued_ns: int
    ack_subject: str
    price: Price = Price()
    body: bytes = b""
    body_ref: ObjectRef | None = None
    slots: int = 1
    tokens: int = 0  # the dispatcher's estimate of the KV tokens that the job adds to its worker
    promoted: bool = False  # bulk work sent to meet its floor, which the engine runs as standard
    roomier: bool = False  # another worker has a longer context, so one that finds the job too long returns it
    prefill: str = ""  # the prefill worker to ask for the prompt's pages; empty if the holder computes them
    trace: Trace | None = None


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    v: int = limits.VERSION
    id: str
    epoch: int  # of the lease that it was packed for
    tickets: list[Ticket]
    alone: bool = False  # a suspect in earlier crashes: nothing else may run beside it


class Origin(msgspec.Struct, frozen=True):
    """Where a worker's answers come from, and what they cost the farm's operator."""

    provider: str = ""  # empty for an engine that runs in the worker
    outside: bool = False
    cost: Price = Price()


class Lease(msgspec.Struct, frozen=True, kw_only=True):
    """A worker's whole state. The highest `serial` wins, so a lost or repeated lease does no harm.

    A prefill worker holds no jobs. Its slots, tokens and `running` count the prompts that it computes for others.
    """

    v: int = limits.VERSION
    worker: str
    model: str
    serial: int
    epoch: int  # goes up when the worker finds that it has lapsed and drops its jobs
    ttl_s: float  # relative, since clocks differ
    state: LeaseState = "serving"
    reason: str = ""
    origin: Origin = Origin()
    role: Role = "both"
    edition: str = ""  # changes with the model's files, its dtype and its quantisation
    kv_layout: str = ""  # pages pass only between workers of one edition and layout; empty for the role "both"
    kinds: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    context_tokens: int = 0
    slots: int = 0
    kv_tokens: int = 0
    free_slots: int = 0
    free_tokens: int = 0
    # What interactive jobs hold. They may fill the worker once more on top of other jobs, which then give way.
    urgent_slots: int = 0
    urgent_tokens: int = 0
    held: list[int] = []  # the JOBS sequences in its custody
    # Those of `held` whose ticket names a prefill worker, from when they are taken until their hand-over has ended or
    # proved needless. The dispatcher counts them against that worker's lease.
    awaiting: list[int] = []
    # What became of those that it let go lately. Two leases repeat each; missing both costs time, never a job.
    ended: dict[int, int] = {}  # with the tokens that each really took
    returned: list[int] = []  # unfinished, through no fault of theirs
    outgrown: list[int] = []  # those of the returned that are too long for it
    running: int = 0
    latency_s: float = 0.0  # of late, to the first token of an interactive stream
    tokens_per_s: float = 0.0
    start_s: float = 0.0  # what it took to load and warm up; 0 if unknown
    host: str = ""
    pid: int = 0
    dtype: str = ""
    weight_bytes: int = 0
    kv_bytes: int = 0
    jobs: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    busy_s: float = 0.0
    kernel_s: dict[str, float] = {}  # the part of `busy_s` spent in native kernels, by kind of work


class Receipt(msgspec.Struct, frozen=True):
    """A worker's answer to a batch, with its lease as of that moment."""

    accepted: bool
    lease: Lease


class Holdings(msgspec.Struct, frozen=True):
    """Some of a worker's tickets, without their bodies, for a dispatcher that did not send them."""

    tickets: list[Ticket]
    alone: bool
    lease: Lease


class Scale(msgspec.Struct, frozen=True, kw_only=True):
    """How many of the farm's own workers a model should have, as its leader sees it."""

    model: str
    desired: int
    workers: int  # that are serving
    reason: str  # the rule that set `desired`
    backlog_tokens: int  # an estimate, of the jobs that wait
    tokens_per_s: float | None = None  # of one full worker; None until measured
    start_s: float | None = None  # likewise


class Heartbeat(msgspec.Struct, frozen=True):
    dispatcher: str
    leaving: bool = False
    scales: list[Scale] = []  # in some heartbeats, of models that it leads


class Unserved(msgspec.Struct, frozen=True):
    """Some of a tenant's jobs ask for what none of their model's workers offers."""

    model: str
    tenant: str
    needs: str


class Fleet(msgspec.Struct, frozen=True):
    """The farm as one dispatcher sees it. Its leases come without their lists of jobs."""

    dispatchers: list[str]
    workers: list[Lease]
    failures: list[Lease] = []  # the last words of workers that stopped for a cause
    results_full: bool = False
    aliases: dict[str, str] = {}  # in words
    targets: dict[str, list[str]] = {}  # the models behind each alias
    unserved: list[Unserved] = []
    unopened: list[str] = []  # tenants whose jobs wait until their spend is known
    scaling: list[Scale] = []
    config_error: str = ""  # why the dispatcher kept its old settings
    more: bool = False  # further workers follow, for whoever asks again with the last one's name

    def why_waiting(self, model: str, tenant: str) -> str:
        """What keeps a tenant's jobs for a model from moving; empty if nothing does."""
        if not self.dispatchers:
            return "no dispatcher is running; start one with `jetfarm dispatcher`, or check the prefix"
        if self.results_full:
            return "RESULTS is full; start a ledger, shorten streams.retention_s or raise streams.results_mb"
        if tenant in self.unopened:
            return "the tenant's budget waits for a ledger to add up its bills; start one with `jetfarm ledger`"
        models = self.targets.get(model, [model])
        everyone = [lease for lease in self.workers if lease.model in models]
        leases = [lease for lease in everyone if lease.role != "prefill"]
        reason = f"no worker serves the model {' or '.join(map(repr, models))}"
        if any(lease.state == "serving" for lease in leases):
            needs = [each.needs for each in self.unserved if (each.model, each.tenant) == (model, tenant)]
            return f"no worker of {model!r} offers {needs[0]}" if needs else ""
        if paused := [lease for lease in leases if lease.state == "paused"]:
            return f"{reason} for now: {paused[-1].reason}"
        if failed := [lease for lease in self.failures if lease.model in models and lease.role != "prefill"]:
            return f"{reason}; the last one stopped: {failed[-1].reason}"
        if len(everyone) > len(leases):
            return f"{reason}, since prefill workers only compute prompts; start one with `--role decode`"
        return f"{reason}; unless the farm autoscales, start one with `jetfarm worker --model`"


def pairing(lease: Lease) -> Pairing:
    """A prefill worker's pages are of use only to a decode worker for which this is the same."""
    return lease.model, lease.edition, lease.kv_layout


def summary(lease: Lease) -> Lease:
    return msgspec.structs.replace(lease, held=[], awaiting=[], ended={}, returned=[], outgrown=[])
