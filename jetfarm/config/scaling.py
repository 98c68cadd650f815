"""One model's scaling settings: its own table, over `[scaling]`, over the defaults."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from jetfarm.config import schedule
from jetfarm.config.settings import Config, Key, ScalingSettings, Shift, WrongSetting, key_text

MOST_SHIFTS = 64


@dataclass(frozen=True)
class Scaling:
    min_workers: int | None = None  # none, or under `jetfarm up` as many as it starts with
    max_workers: int = 100
    interactive_wait_s: float = 2.0
    standard_wait_s: float = 60.0
    bulk_wait_s: float = 600.0
    fall_after_s: float = 120.0
    sleep_after_s: float = 600.0
    tokens_per_s: float = 2000.0
    start_s: float = 60.0
    provision_s: float = 0.0
    time_zone: str = "UTC"
    schedule: tuple[Shift, ...] = ()

    def wait_s(self, priority: str) -> float:
        return float(getattr(self, f"{priority}_wait_s"))

    def scheduled(self, unix_s: float, ahead_s: float = 0.0) -> int:
        """The highest minimum that the schedule has now, or `ahead_s` from now."""
        return max(
            (
                shift.min_workers
                for shift in self.schedule
                for at_s in (unix_s, unix_s + ahead_s)
                if schedule.covers(shift.days, shift.hours, self.time_zone, at_s)
            ),
            default=0,
        )


def scaling_of(config: Config, model: str) -> Scaling:
    own = config.models[model].scaling if model in config.models else None
    return _merged(config.scaling, own or ScalingSettings())


def check_scaling(config: Config) -> None:
    """Raises WrongSetting."""
    _check(("scaling",), config.scaling, config.scaling)
    for name, model in config.models.items():
        if model.scaling is not None:
            key = ("models", name, "scaling")
            if not config.is_model(name):
                raise WrongSetting(key, "would scale nothing: this name is an alias. Put it under the alias' models")
            _check(key, model.scaling, config.scaling)


def _merged(*tables: ScalingSettings) -> Scaling:
    given = (item for table in tables for item in msgspec.structs.asdict(table).items())
    return Scaling(**{name: value for name, value in given if value is not None})


def _check(key: Key, table: ScalingSettings, common: ScalingSettings) -> None:
    def where(name: str) -> Key:
        return (*key, name) if getattr(table, name) is not None else ("scaling", name)

    merged = _merged(common, table)
    if len(merged.schedule) > MOST_SHIFTS:
        raise WrongSetting(where("schedule"), f"may have up to {MOST_SHIFTS} entries")
    texts: list[tuple[Key, str, Callable[[str], object]]] = [(where("time_zone"), merged.time_zone, schedule.zone_of)]
    minimums = [(where("min_workers"), merged.min_workers or 0)]
    for index, shift in enumerate(merged.schedule):
        here = (*where("schedule"), index)
        texts += [((*here, "days"), shift.days, schedule.days_of), ((*here, "hours"), shift.hours, schedule.minutes_of)]
        minimums.append(((*here, "min_workers"), shift.min_workers))
    for here, text, read in texts:
        try:
            read(text)
        except ValueError as error:
            raise WrongSetting(here, str(error)) from None
    for here, least in minimums:
        if least > merged.max_workers:
            raise WrongSetting(here, f"is above {key_text(where('max_workers'))}, which is {merged.max_workers}")
