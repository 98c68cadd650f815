"""The prefill workers, and which prompts they compute for decode workers. Policy only: no I/O and no clock.

A prefill worker has no seat and is in no pool, so nothing that places jobs or counts workers can take it for one that
serves them. A wrong choice here costs time alone: the decoder has the job, and computes whatever does not arrive.
"""

from dataclasses import dataclass

from jetfarm.config import DispatcherSettings
from jetfarm.dispatcher.entry import INTERACTIVE, Entry
from jetfarm.dispatcher.measure import BLOCK_ENDS
from jetfarm.dispatcher.prefixes import Directory, PrefixMemory
from jetfarm.dispatcher.seat import Seat
from jetfarm.protocol.fleet import Lease, Pairing, pairing

KINDS = ("chat", "completion")
OWN_WORK = 2  # a prompt's own tokens also delay the next one, so a short wait beats computing a prefix again


@dataclass(slots=True)
class _Load:
    prompts: int = 0
    tokens: int = 0  # in the cache
    work: int = 0  # those of them to compute


class _Prefiller:
    def __init__(self, lease: Lease, now_s: float) -> None:
        self.lease = lease
        self.heard_s = now_s
        self.prefixes = PrefixMemory(self, lease.kv_tokens, Directory())
        self.bound: dict[int, _Binding] = {}  # by JOBS sequence
        self.load, self.urgent = _Load(), _Load()

    def tokens(self, entry: Entry) -> int:
        """Capped, so that any prompt fits an empty worker: its engine knows the true limit."""
        return min(entry.size.prompt_tokens, self.lease.kv_tokens)

    def work(self, entry: Entry) -> int:
        return entry.size.prompt_tokens - self.prefixes.cached_tokens(entry.size.blocks)

    def fits(self, entry: Entry) -> bool:
        """The lease lags behind what is bound here, and also counts what another dispatcher bound."""
        lease = self.lease
        if entry.urgency == INTERACTIVE:  # on top of the others, as on any worker
            prompts, tokens = max(self.urgent.prompts, lease.urgent_slots), max(self.urgent.tokens, lease.urgent_tokens)
        else:
            prompts = max(self.load.prompts, lease.slots - lease.free_slots)
            tokens = max(self.load.tokens, lease.kv_tokens - lease.free_tokens)
        return prompts < lease.slots and tokens + self.tokens(entry) <= lease.kv_tokens


@dataclass(frozen=True, slots=True)
class _Binding:
    """A prompt, from when its job is staged until its decoder no longer awaits it."""

    entry: Entry
    seat: Seat
    prefiller: _Prefiller
    tokens: int
    work: int
    brings: tuple[int, ...]  # the blocks that it is the first to bring to the decoder


class Prefills:
    def __init__(self, settings: DispatcherSettings) -> None:
        self.settings = settings
        self._workers: dict[str, _Prefiller] = {}
        self._paired: dict[Pairing, list[_Prefiller]] = {}
        self._bound: dict[Seat, dict[int, _Binding]] = {}
        self._coming: set[tuple[Seat, int]] = set()  # blocks that a seat's memory has, and its worker not yet

    @property
    def leases(self) -> list[Lease]:
        return [each.lease for each in self._workers.values()]

    def hear(self, lease: Lease, now_s: float) -> None:
        known = self._workers.get(lease.worker)
        if known and lease.serial <= known.lease.serial:
            return
        if lease.state in ("stopped", "failed"):
            if known:
                self._drop(known)
        elif known:
            known.lease, known.heard_s = lease, now_s
        else:
            self._workers[lease.worker] = known = _Prefiller(lease, now_s)
            self._paired.setdefault(pairing(lease), []).append(known)

    def expire(self, now_s: float) -> list[Lease]:
        lapsed = [each for each in self._workers.values() if now_s - each.heard_s > each.lease.ttl_s]
        for each in lapsed:
            self._drop(each)
        return [each.lease for each in lapsed]

    def excuse(self, now_s: float) -> None:
        for each in self._workers.values():
            each.heard_s = now_s

    def is_worth_a_wait(self, seat: Seat, entry: Entry) -> bool:
        """Whether all that could compute the prompt are full, and computing it on the decoder would hold up streams."""
        able = self._able(seat, entry)
        return bool(able) and not any(each.fits(entry) for each in able) and seat.streams

    def bind(self, seat: Seat, entry: Entry) -> None:
        """Name in a staged job's ticket the prefill worker that would be done with it soonest, if any has room."""
        if not (roomy := [each for each in self._able(seat, entry) if each.fits(entry)]):
            return
        fastest = max(each.lease.tokens_per_s for each in roomy) or 1.0

        def done_s(each: _Prefiller) -> tuple[float, int]:
            ahead = each.urgent if entry.urgency == INTERACTIVE else each.load
            tokens = ahead.work + OWN_WORK * each.work(entry)
            return tokens / (each.lease.tokens_per_s or fastest), each.load.work

        chosen, blocks, seq = min(roomy, key=done_s), entry.size.blocks, entry.ticket.seq
        lacking = blocks[BLOCK_ENDS.index(self._held_tokens(seat, entry)) :]
        brings = tuple(block for block in lacking if (seat, block) not in self._coming)
        binding = _Binding(entry, seat, chosen, chosen.tokens(entry), chosen.work(entry), brings)
        self._bound.setdefault(seat, {})[seq] = chosen.bound[seq] = binding
        self._coming.update((seat, block) for block in brings)
        chosen.prefixes.remember(blocks, seq)
        _count(binding, 1)
        entry.ticket.prefill = chosen.lease.worker

    def follow(self, seat: Seat, *, gone: bool = False) -> None:
        """Free the room of the prompts that are neither on their way to this decoder nor awaited by it."""
        if bound := self._bound.get(seat):
            # Not all that it holds: a job that it has from another dispatcher is queued here, and may be bound anew.
            awaited = seat.handed.keys() & seat.lease.awaiting
            for seq in [seq for seq in bound if gone or not (seq in awaited or seat.expects(seq))]:
                self._release(bound[seq])

    def _able(self, seat: Seat, entry: Entry) -> list[_Prefiller]:
        """None for a job that would gain nothing. An echo needs the prompt's logits, which pages do not carry."""
        if seat.lease.role != "decode" or entry.ticket.kind not in KINDS or "echo" in entry.features:
            return []
        if entry.size.prompt_tokens - self._held_tokens(seat, entry) < self.settings.handover_tokens:
            return []
        context = min(entry.size.prompt_tokens * 3 // 4, seat.lease.context_tokens)  # guessed low, as for a decoder
        paired = self._paired.get(pairing(seat.lease), ())
        return [each for each in paired if each.lease.state == "serving" and each.lease.context_tokens >= context]

    def _held_tokens(self, seat: Seat, entry: Entry) -> int:
        """What is still on its way does not count, or jobs that come together would have the decoder compute it."""
        cached = seat.found_tokens(entry)
        for depth, block in enumerate(entry.size.blocks if self._coming else ()):
            if BLOCK_ENDS[depth] >= cached or (seat, block) in self._coming:
                return BLOCK_ENDS[depth]
        return cached

    def _drop(self, prefiller: _Prefiller) -> None:
        del self._workers[prefiller.lease.worker]
        paired = self._paired[key := pairing(prefiller.lease)]
        paired.remove(prefiller)
        if not paired:
            del self._paired[key]
        for binding in list(prefiller.bound.values()):
            self._release(binding)

    def _release(self, binding: _Binding) -> None:
        seat, ticket = binding.seat, binding.entry.ticket
        del self._bound[seat][ticket.seq], binding.prefiller.bound[ticket.seq]
        if not self._bound[seat]:
            del self._bound[seat]
        self._coming.difference_update((seat, block) for block in binding.brings)
        _count(binding, -1)
        ticket.prefill = ""


def _count(binding: _Binding, sign: int) -> None:
    prefiller = binding.prefiller
    for load in (prefiller.load, prefiller.urgent) if binding.entry.urgency == INTERACTIVE else (prefiller.load,):
        load.prompts += sign
        load.tokens += sign * binding.tokens
        load.work += sign * binding.work
