"""What `compare` prints. Text from the files goes through `repr`, which leaves a terminal nothing to obey."""

from collections.abc import Iterator

from jetfarm.ingest.compare.tally import Accuracy, EmbeddingExample, Errors, Example, Report, Rows, ScoreExample

SIGNIFICANCE = 0.05


def describe(report: Report, a: str, b: str) -> Iterator[str]:
    yield from (f"A: {a}", f"B: {b}", "")
    yield _fact("Rows", f"{report.rows:,}, of which both sides answered {report.compared:,}")
    yield from _errors("A", report.errors_a)
    yield from _errors("B", report.errors_b)
    if report.compared:
        name = {"score": "Same best choice", "embed": "Identical vectors"}.get(report.kind, "Identical texts")
        yield _fact(name, f"{report.agreeing:,} ({_percent(report.agreeing / report.compared)})")
    if shared := report.shared_characters:
        percentiles = f"10th percentile {shared.p10:,.0f}, 90th {shared.p90:,.0f}"
        yield _fact("The others part", f"after a median of {shared.p50:,.0f} characters ({percentiles})")
        yield _fact("", f"which is {report.shared_share:.0%} of the longer text, on average")
    if gap := report.score_difference:
        figures = {"mean": gap.mean, "median": gap.p50, "90th percentile": gap.p90, "99th": gap.p99}
        listed = ", ".join(f"{name} {value:.3g}" for name, value in figures.items())
        yield _fact("Score difference", f"{listed}, largest {gap.largest:.3g}")
        yield _fact("Mean of B - A", f"{report.score_shift:+.3g}")
    if apart := report.cosine_distance:
        figures = {"mean": apart.mean, "median": apart.p50, "1st percentile": apart.p99, "least": apart.largest}
        yield _fact("Cosine similarity", ", ".join(f"{name} {1 - value:.6f}" for name, value in figures.items()))
    if report.accuracy:
        yield from _accuracy(report.accuracy)
    if report.examples:
        yield from ("", "The rows that differ most, by their line in A:")
        for example in report.examples:
            yield from _example(example)


def _fact(name: str, text: str) -> str:
    return f"{name:<18}{text}"


def _percent(share: float) -> str:
    """Rounding never claims all or none."""
    return f"{min(max(share, 0.0001), 0.9999) if 0 < share < 1 else share:.2%}"


def _rows(rows: Rows) -> str:
    if not rows.count:
        return "0"
    lines = ", ".join(map(str, rows.first_lines)) + (", ..." if rows.count > len(rows.first_lines) else "")
    return f"{rows.count:,} ({'line' if rows.count == 1 else 'lines'} {lines})"


def _errors(side: str, errors: Errors) -> Iterator[str]:
    yield _fact(f"Errors in {side}", _rows(errors))
    if errors.count:
        yield _fact("", f"the first: {errors.first_message!r}")


def _accuracy(accuracy: Accuracy) -> Iterator[str]:
    yield ""
    yield _fact("Labelled rows", f"{accuracy.rows:,}")
    yield _fact("Accuracy", f"A {_percent(accuracy.a)}, B {_percent(accuracy.b)}")
    yield _fact("Only A right", _rows(accuracy.only_a))
    yield _fact("Only B right", _rows(accuracy.only_b))
    if accuracy.a != accuracy.b:
        better = "A" if accuracy.a > accuracy.b else "B"
        verdict = "is unlikely to be chance" if accuracy.p_value < SIGNIFICANCE else "could be chance"
        p_value = "p < 0.0001" if accuracy.p_value < 0.0001 else f"p = {accuracy.p_value:.2g}"
        yield f"{better}'s lead {verdict} (McNemar's exact test, {p_value})."


def _example(example: Example) -> Iterator[str]:
    if isinstance(example, EmbeddingExample):
        yield f"  line {example.line}: similarity {1 - example.cosine_distance:.6f}"
    elif isinstance(example, ScoreExample):
        scores = f"choice {example.choice} scores {example.a:.6g} in A and {example.b:.6g} in B"
        bests = f"; the best is {example.best_a} in A and {example.best_b} in B"
        yield f"  line {example.line}: {scores}{bests if example.best_a != example.best_b else ''}"
    else:
        yield f"  line {example.line}, at character {example.shared_characters + 1:,}:"
        yield from (f"    A {example.a!r}", f"    B {example.b!r}")
