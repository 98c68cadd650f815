"""A record as an SVG chart. It has no background, and its colours are mid-tones that suit light and dark pages."""

from html import escape

from benchmarks.speed import verdicts
from benchmarks.speed.record import Record
from benchmarks.speed.tables import heading, times
from benchmarks.speed.verdicts import Race, Verdict

WIDTH, LEFT, BARS = 880, 230, 480
BAR, PITCH = 13, 16
INK, VLLM, FLOOR, GAIN = "#747d89", "#949ca6", "#2a9d8f", "#3b82d6"
SHARES = {
    "products": GAIN,
    "attention": "#e08a1e",
    "sampling": "#9467d0",
    "other": "#5cb8d6",
    "Python": "#d9577e",
    "farm": "#8c6d46",
}
LEGEND = {"products": "matrix products", "other": "other kernels"}
TITLES = {
    "large": "generate, 1.7B model",
    "long": "generate, 4,000-token prompts",
    "edit": "edit, both speculating",
    "converse": "converse, both speculating",
}


class _Canvas:
    def __init__(self) -> None:
        self.y = 8
        self.shapes: list[str] = []

    def text(self, x: float, content: str, style: str = "") -> None:
        self.shapes.append(f'<text x="{x:.0f}" y="{self.y + BAR - 2}"{style}>{escape(content)}</text>')

    def box(self, x: float, width: float, colour: str, overhang: int = 0) -> None:
        place = f'x="{x:.1f}" y="{self.y - overhang}" width="{width:.1f}" height="{BAR + 2 * overhang}"'
        self.shapes.append(f'<rect {place} fill="{colour}"/>')

    def title(self, content: str) -> None:
        self.text(8, content, ' font-size="14" font-weight="bold"')
        self.y += 24


def svg(record: Record) -> str:
    canvas = _Canvas()
    if races := [race for race in verdicts.against_vllm(record) if race.ours]:
        canvas.title("Time for each workload, on a scale of its own. Shorter is better")
        _legend(canvas)
        for race in races:
            _workload(canvas, record, race)
        canvas.y += 8
    if gains := [race for race in (*verdicts.speculation(record), *verdicts.quantisation(record)) if race.ratio]:
        canvas.title("Speed against the same farm without the feature. A tick marks the target")
        _gains(canvas, gains)
    canvas.text(8, heading(record) + ("; QUICK RUN" if record.setup.quick else ""), ' font-size="11"')
    height = canvas.y + 24
    frame = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style} role="img">'
    title = "<title>jetfarm beside vLLM and the arithmetic floor, and the gains of speculation and quantisation</title>"
    return "\n".join([opening, title, *canvas.shapes, "</svg>\n"])


def _legend(canvas: _Canvas) -> None:
    canvas.text(8, "jetfarm's time goes to")
    x = float(LEFT)
    for kind, colour in SHARES.items():
        name = LEGEND.get(kind, kind)
        canvas.box(x, BAR, colour)
        canvas.text(x + BAR + 5, name)
        x += BAR + 24 + 6 * len(name)
    canvas.y += 28


def _workload(canvas: _Canvas, record: Record, race: Race) -> None:
    assert race.ours
    ours_s = race.ours.answers.seconds
    # One row at a time is bound by the memory's speed, so an arithmetic floor says nothing about it.
    floor = None if race.workload in verdicts.SPECULATION else record.floors.get(race.workload)
    scale = BARS / max(ours_s, race.theirs.seconds if race.theirs else 0, floor.seconds if floor else 0)
    canvas.text(8, TITLES.get(race.title, race.title), ' font-weight="bold"')
    if race.theirs:
        canvas.box(LEFT, race.theirs.seconds * scale, VLLM)
        canvas.text(LEFT + race.theirs.seconds * scale + 6, f"vLLM {race.theirs.seconds:.1f} s")
        canvas.y += PITCH
    x = float(LEFT)
    for kind, seconds in verdicts.time_split(race.ours).items():
        canvas.box(x, seconds * scale, SHARES[kind])
        x += seconds * scale
    canvas.text(
        x + 6, f"jetfarm {ours_s:.1f} s" + (f", {times(race.ratio)}" if race.ratio else ""), ' font-weight="bold"'
    )
    canvas.y += PITCH
    if floor:
        canvas.box(LEFT, floor.seconds * scale, FLOOR)
        canvas.text(LEFT + floor.seconds * scale + 6, f"floor {floor.seconds:.1f} s")
        canvas.y += PITCH
    canvas.y += 12


def _gains(canvas: _Canvas, races: list[Race]) -> None:
    scale = BARS / max(max(race.ratio or 0, race.target or 0) for race in races)
    for race in races:
        ratio, target = race.ratio or 0, race.target or 0
        canvas.text(8, race.title, ' font-weight="bold"')
        canvas.box(LEFT, ratio * scale, GAIN)
        judged = race.verdict != Verdict.REPORTED
        if judged:
            canvas.box(LEFT + target * scale - 1.5, 3, SHARES["attention"], overhang=3)
        aim = f"target {times(target)}" if judged else "no target here"
        canvas.text(LEFT + max(ratio, target * judged) * scale + 8, f"{times(ratio)}, {aim}")
        canvas.y += PITCH + 6
    canvas.y += 8
