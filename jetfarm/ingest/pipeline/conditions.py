"""A step's `when`: a comparison of a row's value with a constant or with another of its values. Nothing is run."""

import operator
import re
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from jetfarm.errors import BadInput

_FORM = re.compile(r"\s*\{([^{}]+)\}\s*(==|!=|<=|>=|<|>|in\b|not\s+in\b)(.*)", re.DOTALL)
_NAME = re.compile(r'\{([^{}"]+)\}')
_ORDERS: Mapping[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

Constant = str | int | float | bool | None


class Condition:
    def __init__(self, text: str) -> None:
        if not (form := _FORM.fullmatch(text)):
            raise BadInput(
                f"{text[:80]!r} is no condition. Write a name in braces, one of == != < <= > >= in, not in, "
                'and a value, as in "{small.confidence} < 0.8".'
            )
        self._sign, right = " ".join(form[2].split()), form[3].strip()
        is_list = self._sign.endswith("in")
        other = None if is_list else _NAME.fullmatch(right)
        self.names = (form[1], other[1]) if other else (form[1],)
        try:
            listed = "[]" if other else right if is_list else f"[{right}]"
            self._constants = msgspec.json.decode(listed, type=list[Constant])
        except (msgspec.DecodeError, RecursionError):
            self._constants = []
        if not (other or len(self._constants) == 1 or (is_list and self._constants)):
            wanted = 'a list, such as ["a", "b"]' if is_list else 'a number, a "text", true, false, null or a {name}'
            raise BadInput(
                f"After {self._sign} comes {wanted}, and not {right[:80]!r}. "
                "For several conditions, give `when` a list."
            )
        if self._sign in _ORDERS and any(each is None or isinstance(each, bool) for each in self._constants):
            raise BadInput(f"{right} has no order. Compare it with == or !=.")

    def holds(self, values: Mapping[str, object]) -> bool:
        """As in SQL, a null meets no condition but a test for null. Raises BadInput, which fails this row alone."""
        left, *rest = (present(values[name]) for name in self.names)
        negated = self._sign in ("!=", "not in")
        if left is None or None in rest:
            return not negated and any(each is None or present(each) is None for each in self._constants)
        if rest:  # two cells of a CSV file are numbers if both read as one
            numbers = _number(left), _number(rest[0])
            pairs = [(_text(left), _text(rest[0])) if None in numbers else numbers]
        else:
            pairs = [self._alike(left, each) for each in self._constants if each is not None]
        if self._sign in _ORDERS:
            return _ORDERS[self._sign](*pairs[0])
        return any(a == b for a, b in pairs) != negated

    def _alike(self, value: object, constant: Constant) -> tuple[Any, Any]:
        if isinstance(constant, bool):
            return _text(value).lower(), _text(constant)
        if isinstance(constant, str):
            return _text(value), _text(constant)
        if (number := _number(value)) is None:
            raise BadInput(f"`when` needs a number in {self.names[0]!r}, which holds {_text(value)[:40]!r}.")
        return number, _number(constant)


def present(value: object) -> object:
    """CSV has no null but the empty cell."""
    return None if isinstance(value, str) and not value.strip() else value


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _number(value: object) -> Decimal | None:
    """Exact, since two ids of 20 digits can be the same float."""
    try:
        number = Decimal(_text(value))
    except InvalidOperation:
        return None
    return None if number.is_nan() else number
