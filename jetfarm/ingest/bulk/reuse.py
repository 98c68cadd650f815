"""Which of an earlier try's jobs still stand. Policy only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Editions = Mapping[str, Mapping[str, Sequence[str]]]  # by the name that the jobs give, and by the model that serves it


@dataclass(frozen=True, slots=True)
class Try:
    """One start of the command. A model that had no worker has no editions."""

    tenant: str
    truncate: bool = False
    detached: bool = False
    editions: Editions | None = None


def with_known_editions(now: Editions, earlier: Sequence[Try]) -> Editions:
    """Where the farm cannot tell, a model is taken to be what it last was."""
    known = {name: dict(served) for name, served in now.items()}
    untold = {name for name, served in now.items() if not served}
    for each in reversed(earlier):
        for name, served in (each.editions or {}).items():
            if name in untold and not known[name]:
                known[name] = dict(served)
            for model, editions in served.items():
                if model in known.get(name, ()) and not known[name][model]:
                    known[name][model] = editions
    return known


def changed_models(then: Editions, now: Editions) -> set[str]:
    """Those that no longer stand behind their name, or none of whose workers has the edition that it had."""
    changed = set()
    for name in then.keys() & now.keys():
        for model, editions in then[name].items() if now[name] else ():
            current = now[name].get(model)
            if current is None or (current and editions and set(current).isdisjoint(editions)):
                changed.add(model)
    return changed


class Reuse:
    def __init__(self, earlier: Mapping[int, Try], now: Try, *, retry_failed: bool) -> None:
        self._earlier = earlier
        self._now = now
        self._retry_failed = retry_failed
        self._changed = {
            number: changed_models(each.editions or {}, now.editions or {}) for number, each in earlier.items()
        }

    def counts(self, number: int, served_model: str | None) -> bool:
        """Whether a job of that try is one of this run's. It has no `served_model` while it has no result."""
        then, changed = self._earlier[number], self._changed[number]
        if then.truncate and not self._now.truncate:  # its prompt may have been cut
            return False
        if served_model is None:
            return not changed and then.tenant == self._now.tenant
        return served_model not in changed if served_model else not changed

    def goes_again(self, number: int, code: str | None, retryable: bool) -> bool:
        """Whether a job that ended with this error code, if any, is to be run under a new id."""
        fits_now = code == "context_length_exceeded" and self._now.truncate and not self._earlier[number].truncate
        return bool(code) and (retryable or self._retry_failed or fits_now)
