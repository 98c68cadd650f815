"""The figures against their targets."""

from dataclasses import dataclass

GROWTH = 1.1  # of the time for a row: ten times the rows may take eleven times as long
PEAK_BYTES = 500_000_000
SHARE = 0.8


@dataclass(frozen=True)
class Size:
    rows: int
    rows_per_s: float
    farm_jobs_per_s: float
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return self.rows / self.rows_per_s


def verdicts(small: Size, large: Size) -> list[tuple[str, bool]]:
    """Each figure in words, and whether it meets its target."""
    times, allowed = large.seconds / small.seconds, GROWTH * large.rows / small.rows
    found = [
        (
            f"{large.rows:,} rows take {large.seconds:.1f} s and {small.rows:,} take {small.seconds:.1f} s: "
            f"{times:.2f}x (at most {allowed:.3g}x)",
            times <= allowed,
        )
    ]
    for size in (small, large):
        share = size.rows_per_s / size.farm_jobs_per_s
        speed = f"{size.rows_per_s:,.0f} rows/s against the farm's own {size.farm_jobs_per_s:,.0f} jobs/s"
        memory = f"{size.peak_bytes / 1e6:.0f} MB at the peak (under {PEAK_BYTES / 1e6:.0f})"
        found.append((f"{size.rows:,} rows: {speed}: {share:.1%} (at least {SHARE:.0%})", share >= SHARE))
        found.append((f"{size.rows:,} rows: {memory}", size.peak_bytes < PEAK_BYTES))
    return found
