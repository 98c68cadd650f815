"""Prints each side's speed, and its share of the card's peak."""

from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.gpu.peak import Peak
from benchmarks.gpu.sides import Setting


@dataclass(frozen=True)
class Side:
    name: str
    seconds: dict[str, float]  # by case. One that it could not run is absent
    weight_bytes: float  # of each weight of the layers


def print_report(setting: Setting, peak: Peak, number_bytes: int, ours: Side, others: list[Side]) -> None:
    table = Table("Case", "Engine", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Seconds", "Prompt tokens/s", "Output tokens/s", "Arithmetic", "Bandwidth", "jetfarm's speed"):
        table.add_column(title, justify="right")
    for case in setting.cases:
        for side in (ours, *others):
            if (seconds := side.seconds.get(case.name)) is None:
                table.add_row(case.name, side.name, "failed")
                continue
            least_bytes = case.least_bytes(setting.model, side.weight_bytes, number_bytes)
            table.add_row(
                case.name,
                side.name,
                f"{seconds:,.2f}",
                f"{case.jobs * case.prompt_tokens / seconds:,.0f}",
                f"{case.jobs * case.output_tokens / seconds:,.0f}",
                f"{case.least_operations(setting.model) / seconds / peak.operations_per_s:.1%}",
                f"{least_bytes / seconds / peak.bytes_per_s:.1%}",
                "" if side is ours else f"{seconds / ours.seconds[case.name]:.2f}x",
            )
        table.add_section()
    console = Console(width=120, highlight=False)
    console.print(table)
    console.print(
        "Arithmetic and Bandwidth are the least work that a case needs, in that time, as shares of the measured peak: "
        f"{peak.operations_per_s / 1e12:,.2f} TFLOP/s and {peak.bytes_per_s / 1e9:,.0f} GB/s."
    )
