"""Money is an integer count of billionths ("nanos") of the currency unit, and a decimal string in JSON."""

from decimal import Decimal

import msgspec

from jetfarm.errors import BadInput

NANOS = 10**9
MILLION = 10**6
MOST_AMOUNT = 10**9


class Usage(msgspec.Struct, frozen=True):
    """The tokens that a job is charged for. `cached_tokens` are part of `prompt_tokens`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Price(msgspec.Struct, frozen=True):
    """Nanos for a million tokens."""

    input: int = 0
    cached_input: int = 0
    output: int = 0

    def cost_nanos(self, usage: Usage) -> int:
        """The job's cost, rounded once, half up."""
        exact = (
            (usage.prompt_tokens - usage.cached_tokens) * self.input
            + usage.cached_tokens * self.cached_input
            + usage.completion_tokens * self.output
        )
        return (exact + MILLION // 2) // MILLION


def money_text(nanos: int) -> str:
    """`1500000` gives `0.0015`: exact, and never in exponent form."""
    whole, fraction = divmod(nanos, NANOS)
    return f"{whole}.{fraction:09d}".rstrip("0").rstrip(".")


def nanos_of(amount: Decimal | float | str, name: str) -> int:
    """Rounded down. `name` is the amount's, for the error."""
    try:
        if 0 <= (exact := Decimal(str(amount))) < MOST_AMOUNT:
            return int(exact * NANOS)
    except ArithmeticError:
        pass
    raise BadInput(f"{name} takes an amount such as 2.50, in the currency of the prices, not {str(amount)[:40]!r}.")


def money(nanos: int) -> Decimal:
    return Decimal(money_text(nanos))
