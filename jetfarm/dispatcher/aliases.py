"""What a job's model name stands for. Policy only: no I/O and no clock."""

import math
from collections.abc import Callable, Mapping, Sequence

from jetfarm.config import Config
from jetfarm.dispatcher.entry import Entry
from jetfarm.protocol.about import Served
from jetfarm.protocol.fleet import Lease
from jetfarm.protocol.money import Price
from jetfarm.protocol.subjects import short_hash


class Aliases:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._splits = {
            name: {model: weight for model, weight in (alias.split or {name: 1.0}).items() if weight}
            for name, alias in config.aliases.items()
        }
        self.targets = {
            name: list(dict.fromkeys([*self._splits[name], *alias.fallback])) for name, alias in config.aliases.items()
        }
        self._groups = _connected(self.targets)
        self._prices: dict[tuple[str, str, str], Price] = {}

    def group(self, model: str) -> str:
        """Names that share workers are planned together, and by one dispatcher."""
        return self._groups.get(model, model)

    def models(self, entry: Entry, served: Callable[[str], bool]) -> list[str]:
        """The job's side of the split, then the fallbacks. A version that cannot serve it drops out of the split."""
        name = entry.lane.model
        if name not in self._splits:
            return [name]
        split = self._splits[name]
        versions = [model for model in split if served(model)] or list(split)
        if len(versions) > 1:
            who = f"{entry.lane.tenant}\0{entry.session}" if entry.session else entry.ticket.key
            versions = [min(versions, key=lambda model: _draw(name, model, who) / split[model])]
        return list(dict.fromkeys([*versions, *self._config.aliases[name].fallback]))

    def price(self, name: str, served_model: str, priority: str) -> Price:
        if (price := self._prices.get((name, served_model, priority))) is None:
            price = self._config.price(name, served_model, priority)
            if name in self._config.models or name in self._splits:  # the others are any that a producer makes up
                self._prices[name, served_model, priority] = price
        return price

    def served(self, name: str, priority: str, leases: Sequence[Lease]) -> list[Served]:
        found = []
        for model in self.targets.get(name, [name]):
            own = [lease for lease in leases if lease.model == model and lease.state in ("serving", "paused")]
            editions = sorted({lease.edition for lease in own})
            context_tokens = max((lease.context_tokens for lease in own), default=0)
            kinds = sorted({kind for lease in own for kind in lease.kinds})
            found.append(Served(model, self.price(name, model, priority), editions, context_tokens, kinds))
        return found

    def described(self) -> dict[str, str]:
        words = {}
        for name, split in self._splits.items():
            shares = ", ".join(f"{model} {100 * weight / sum(split.values()):.3g}%" for model, weight in split.items())
            words[name] = "; then ".join([shares, *self._config.aliases[name].fallback])
        return words


def _draw(*names: str) -> float:
    """Exponentially distributed, so the least of draw over weight falls to each in proportion to its weight.

    It is the same on every dispatcher, and raising one weight moves jobs only towards that version.
    """
    return -math.log((int(short_hash(*names, chars=12), 16) + 1) / (16**12 + 1))


def _connected(targets: Mapping[str, list[str]]) -> dict[str, str]:
    groups: dict[str, frozenset[str]] = {}
    for name, models in targets.items():
        joined = frozenset().union(*(groups.get(each, {each}) for each in (name, *models)))
        groups.update(dict.fromkeys(joined, joined))
    return {name: min(group) for name, group in groups.items()}
