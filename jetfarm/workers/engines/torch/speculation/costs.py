"""What a pass through a model costs, by its number of rows. Policy only: times are handed in."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

# Close together where kernels work in tiles of a few rows. Beyond the last, the cost is in proportion to the rows.
_KNOTS = (*range(1, 15), 16, 18, 19, 24, 25, 32, 40, 48, 64, 96, 128, 192, 256, 384, 512)
_WIDTHS = np.diff(_KNOTS)
_LEVEL_RATE, _SHAPE_RATE, _DOUBT_RATE = 0.5, 0.1, 0.002
_MOST_UNSHAPED = 32  # passes in a row that change the level alone, which takes far less time
_MOST_SURPRISE = 0.3  # another process may have had the core


class CostCurve:
    """A level, which follows the machine's load and the contexts' lengths, times a shape.

    The shape is flat while the arithmetic hides behind the reading of the weights, and may rise in stairs after that.
    It is learnt from how one pass differs from the one before, since the level cancels out there.
    """

    def __init__(self, measured_s: Mapping[int, float]) -> None:
        """Starts from the seconds that some numbers of rows took, of which 1 is one."""
        counts = sorted(measured_s)
        # A disturbed measure is too long, never too short, and fewer rows cannot truly cost more.
        seconds = list(itertools.accumulate((measured_s[count] for count in reversed(counts)), min))[::-1]
        at_knots = np.interp(_KNOTS, counts, seconds) * np.maximum(1, np.array(_KNOTS) / counts[-1])
        self._level_s = seconds[0]
        self._rises = np.diff(np.log(at_knots))
        self._shape: list[float] = (at_knots / at_knots[0]).tolist()
        self._last_rows, self._unshaped = 1, 0

    def seconds(self, rows: int) -> float:
        if rows >= _KNOTS[-1]:
            return self._level_s * self._shape[-1] * rows / _KNOTS[-1]
        at = bisect_right(_KNOTS, rows) - 1
        low, high = self._shape[at : at + 2]
        return self._level_s * (low + (high - low) * (rows - _KNOTS[at]) / (_KNOTS[at + 1] - _KNOTS[at]))

    @property
    def row_s(self) -> float:
        """What a row costs in a large pass."""
        return self._level_s * self._shape[-1] / _KNOTS[-1]

    def observe(self, rows: int, seconds: float) -> None:
        surprise = math.log(max(seconds, 1e-9) / self.seconds(rows))
        bounded = max(-_MOST_SURPRISE, min(surprise, _MOST_SURPRISE))
        self._unshaped += 1
        if rows != self._last_rows or self._unshaped == _MOST_UNSHAPED:
            self._reshape(rows, bounded)
        self._level_s *= math.exp(_LEVEL_RATE * bounded)

    def _reshape(self, rows: int, surprise: float) -> None:
        """Leaves the cost of these rows as it was."""
        # A number of rows that seems dear is never tried, so a wrong measure of it would last. So the shape drifts
        # towards the best that the hardware could do, and measures hold it where that is untrue.
        best = np.diff(np.log(np.maximum(1, np.array(_KNOTS) * self._shape[-1] / _KNOTS[-1])))
        crossed, before_s = _passed(rows) - _passed(self._last_rows), self.seconds(rows)
        self._rises += _DOUBT_RATE * self._unshaped * (best - self._rises)
        self._rises += _SHAPE_RATE * surprise * crossed / max(1, float(crossed @ crossed))
        self._rises = np.maximum(self._rises, 0)
        self._shape = [1.0, *np.exp(np.cumsum(self._rises)).tolist()]
        self._level_s *= before_s / self.seconds(rows)
        self._last_rows, self._unshaped = rows, 0


def _passed(rows: int) -> NDArray[np.float64]:
    """How much of the way from each knot to the next lies below that many rows."""
    shares: NDArray[np.float64] = np.clip((rows - np.array(_KNOTS[:-1])) / _WIDTHS, 0, 1)
    return shares
