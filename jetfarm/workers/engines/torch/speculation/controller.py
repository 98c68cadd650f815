"""Decides who drafts, with which drafter, and how far. Policy only: times are handed in.

Everything is reckoned in seconds. An accepted token is worth what a token has lately cost, a row costs what it adds to
the step, and the draft model costs its own passes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from jetfarm.workers.engines.torch.speculation.chances import Chances, Form
from jetfarm.workers.engines.torch.speculation.costs import CostCurve
from jetfarm.workers.engines.torch.speculation.guess import Guess

LONGEST_MODEL_DRAFT = 12
MOST_MODEL_DRAFTS = 32  # in one step

_SUREST = 0.95
_MARGIN = 1.1  # a near thing is not worth the risk
_LEAST_PRICE = 0.1  # of a row that seems free, as a share of one that is not
_STAKE = 0.005  # the share of the time that each drafter may lose on finding out whether it pays
_FREE_SEARCHES, _SAVED_SEARCHES = 3, 32
_MEMORY = 0.95


@dataclass(frozen=True, slots=True)
class Terms:
    """What drafts cost and earn in one step."""

    rows: int  # without drafts
    streams: int  # the answers that share the fixed cost of a step
    spare_rows: int
    worth_s: float  # of an accepted token
    break_even: float  # no row pays at a lower chance than this
    allowance_s: float  # for each answer's searches


@dataclass(frozen=True, slots=True)
class Prospect:
    """An answer that the draft model could draft for."""

    chance: float  # that each token is right
    room: int  # the most tokens to draft
    rival: Sequence[float] = ()  # the chances of the suffix index's draft, which it would replace
    lag: int = 0  # tokens that the draft model must catch up on first
    horizon: int = 1  # tokens to come, which have to repay that
    reached: float = 1.0  # the chance of what it has drafted already

    def gain(self, depth: int) -> float:
        """The tokens that so many more passes are expected to add."""
        return self.reached * self.chance * (1 - self.chance ** min(depth, self.room)) / (1 - self.chance)


class Controller:
    def __init__(self, steps: CostCurve, passes: CostCurve | None = None) -> None:
        """`steps` are the model's, and `passes` the draft model's."""
        self.steps = steps
        self.passes = passes
        self.chances = Chances()
        self.search_s = 5e-5
        self._gained = self._spent = 4.0  # fading sums, in plain steps: what steps achieved, and what they cost
        self._answer_tokens = 128.0
        self._model_debt_s = 0.0

    def terms(self, rows: int, streams: int, spare_rows: int) -> Terms | None:
        """None if even a sure draft would not pay, as in a full batch."""
        if spare_rows < 1:
            return None
        worth_s = self.steps.seconds(streams) / streams / max(1, self._gained / self._spent)
        break_even = min(self._price_s(rows, more) / more for more in (1, 3, 6, 12, 24)) / worth_s
        if break_even >= _SUREST:
            return None
        return Terms(rows, streams, spare_rows, worth_s, break_even, _STAKE * self.steps.seconds(rows) / streams)

    def opening_balance_s(self) -> float:
        """An answer is searched for while its balance lasts. Each search costs, and each accepted token earns."""
        return _FREE_SEARCHES * self.search_s

    def credited(self, balance_s: float, earned_s: float) -> float:
        return min(balance_s + earned_s, _SAVED_SEARCHES * self.search_s)

    def rate(self, terms: Terms, form: Form, guess: Guess) -> list[float]:
        """The chances of the guess's tokens, as far as any could pay."""
        return list(itertools.takewhile(terms.break_even.__lt__, self.chances.of(form, guess)))

    def lengths(self, terms: Terms, drafts: Sequence[Sequence[float]]) -> list[int]:
        """How many tokens of each draft get a row: the likeliest, as many as earn the most."""
        tokens = sorted((-chance, number) for number, chances in enumerate(drafts) for chance in chances)
        best_s, earned_s, count = 0.0, 0.0, 0
        for rows, (chance, _) in enumerate(tokens[: terms.spare_rows], 1):
            earned_s -= chance * terms.worth_s
            if (net_s := earned_s - self._price_s(terms.rows, rows)) > best_s:
                best_s, count = net_s, rows
        lengths = [0] * len(drafts)
        for _, number in tokens[:count]:
            lengths[number] += 1
        return lengths

    def horizon(self, generated: int, left: int) -> int:
        """How many more tokens an answer is likely to have. Most end before their limit."""
        return min(left, max(generated, round(self._answer_tokens) - generated, 8))

    def could_model_pay(self, terms: Terms, chance: float) -> bool:
        """A quick test, for an answer at best: its share of a pass for all, and no catching up."""
        if self.passes is None:
            return False
        sharers = min(terms.streams, MOST_MODEL_DRAFTS)
        return (chance - terms.break_even) * terms.worth_s > self.passes.seconds(sharers) / sharers

    def choose(self, terms: Terms, taken_rows: int, prospects: Sequence[Prospect]) -> list[int]:
        """The prospects that the draft model should run for now, if any. Drafts have `taken_rows` so far."""
        assert self.passes is not None
        rows, row_s = terms.rows + taken_rows, self.passes.row_s
        best_s, chosen = 0.0, list[int]()
        for depth in range(1, min(7, max((prospect.room for prospect in prospects), default=0) + 1)):
            offers = []
            for number, prospect in enumerate(prospects):
                gain, more = prospect.gain(depth), min(depth, prospect.room) - len(prospect.rival)
                instalment_s = prospect.lag * row_s * min(1, (1 + gain) / prospect.horizon)
                earned_s = (gain - sum(prospect.rival)) * terms.worth_s - _MARGIN * instalment_s
                offers.append((earned_s - more * terms.break_even * terms.worth_s, earned_s, more, number))
            offers.sort(reverse=True)
            total_s, added = 0.0, 0
            for count, (_, earned_s, more, _) in enumerate(offers[:MOST_MODEL_DRAFTS], 1):
                total_s, added = total_s + earned_s, added + more
                net_s = total_s - self._price_s(rows, added) - _MARGIN * depth * self.passes.seconds(count)
                if net_s > best_s and taken_rows + added <= terms.spare_rows:
                    best_s, chosen = net_s, [offer[-1] for offer in offers[:count]]
        return chosen

    def observe_step(self, rows: int, drafted: int, accepted: int, seconds: float, drafting_s: float) -> None:
        """Learn from a step with no prefill, whose `rows` include the drafted ones."""
        self.steps.observe(rows, seconds)
        streams = rows - drafted
        self._gained = self._gained * _MEMORY + 1 + accepted / streams
        self._spent = self._spent * _MEMORY + (self.steps.seconds(rows) + drafting_s) / self.steps.seconds(streams)

    def observe_searches(self, count: int, seconds: float) -> None:
        self.search_s *= 1.1 if seconds > count * self.search_s else 1 / 1.1  # a median, which no pause upsets

    def observe_model(self, terms: Terms, forms: Sequence[Form], spent_s: float, accepted: int) -> None:
        """A draft model that failed gets another chance once its losses are a small share of the time since."""
        stake_s = _STAKE * self.steps.seconds(terms.rows)
        self._model_debt_s = max(0, self._model_debt_s + spent_s - accepted * terms.worth_s - stake_s)
        if not spent_s and not self._model_debt_s:
            self.chances.forgive_model(forms)

    def observe_answer(self, tokens: int) -> None:
        self._answer_tokens += 0.1 * (tokens - self._answer_tokens)

    def _price_s(self, rows: int, more: int) -> float:
        added_s = self.steps.seconds(rows + more) - self.steps.seconds(rows)
        return max(_MARGIN * added_s, more * _LEAST_PRICE * self.steps.row_s)
