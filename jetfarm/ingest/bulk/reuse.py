"""Which of an earlier try's jobs still stand. Policy only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jetfarm.protocol.about import About


@dataclass(frozen=True, slots=True)
class Try:
    """One start of the command."""

    tenant: str
    truncate: bool = False
    detached: bool = False


class Editions:
    """What the run's models are now. One that has no worker is taken to be what it last was."""

    def __init__(self, names: Sequence[str], last: Mapping[str, Sequence[str]]) -> None:
        self.known = dict(last)  # by model
        self.refused: set[str] = set()  # models with answers of another edition
        self._names = names
        self._targets: set[str] | None = None
        self._told: set[str] = set()
        self._trusted: dict[str, set[str]] = {}  # the editions that were accepted with no worker to compare them to

    def hear(self, abouts: Mapping[str, About]) -> set[str]:
        """Returns the models whose answers, as it now turns out, were accepted wrongly."""
        served = [each for about in abouts.values() for each in about.served]
        if len(abouts) == len(self._names):
            self._targets = {each.model for each in served}
        told = {each.model: each.editions for each in served if each.editions}
        self.known |= told
        self._told |= told.keys()
        return {model for model, editions in told.items() if self._trusted.pop(model, set()) - set(editions)}

    def accepts(self, model: str, edition: str) -> bool:
        gone = self._targets is not None and model not in self._targets
        if gone or edition not in self.known.get(model, (edition,)):
            self.refused.add(model)
            return False
        if model not in self._told:
            self._trusted.setdefault(model, set()).add(edition)
        return True


class Reuse:
    def __init__(self, earlier: Mapping[int, Try], now: Try, editions: Editions, *, retry_failed: bool) -> None:
        self._earlier = earlier
        self._now = now
        self._editions = editions
        self._retry_failed = retry_failed

    def counts(self, number: int, served_model: str | None, edition: str | None) -> bool:
        """Whether a job of that try is one of this run's. The model is None with no result, and empty if none ran."""
        then = self._earlier[number]
        if then.truncate and not self._now.truncate:  # its prompt may have been cut
            return False
        if served_model is None:
            return then.tenant == self._now.tenant
        return not served_model or self._editions.accepts(served_model, edition or "")

    def goes_again(self, number: int, code: str | None, retryable: bool) -> bool:
        """Whether a job that ended with this error code, if any, is to be run under a new id."""
        fits_now = code == "context_length_exceeded" and self._now.truncate and not self._earlier[number].truncate
        return bool(code) and (retryable or self._retry_failed or fits_now)
