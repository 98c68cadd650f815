"""An estimate as lines of plain text, safe for a terminal."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal

from jetfarm.cli.dry_run.findings import Estimate, Example, Faults, Shown

_NAMED_MODELS = 3


def describe(estimate: Estimate) -> list[str]:
    lines = [line for shown in estimate.shown for line in _prompt(shown)]
    lines += _rows(estimate)
    if estimate.jobs:
        lines += [*_tokens(estimate), _fact("Cost", _cost(estimate))]
    lines += _faults(estimate)
    if notes := list(_notes(estimate)):
        lines += ["", *notes]
    return [_harmless(line) for line in lines]


def _prompt(shown: Shown) -> Iterator[str]:
    size = "would fail" if shown.prompt_tokens is None else _some(shown.prompt_tokens, "token")
    yield f"{shown.place} ({size}):"
    yield from (f"  | {line}" for line in shown.text.split("\n"))
    if shown.choices:
        more = shown.choice_count - len(shown.choices)
        yield "  Choices: " + ", ".join(map(repr, shown.choices)) + (f" and {more:,} more" if more else "")
    yield ""


def _rows(estimate: Estimate) -> Iterator[str]:
    yield _fact("Rows", f"{estimate.rows:,}")
    if estimate.done:
        yield _fact("Already done", f"{estimate.done:,}")
    if estimate.duplicates:
        yield _fact("Duplicates", f"{estimate.duplicates:,}, answered by another row's job")
    yield _fact("Jobs to run", f"{estimate.jobs:,}")


def _tokens(estimate: Estimate) -> Iterator[str]:
    rough = _is_rough(estimate)
    yield _fact("Prompt tokens", _amount(estimate.prompt_tokens, rough))
    if estimate.cached_tokens:
        share = min(estimate.cached_tokens / estimate.prompt_tokens, 0.999)
        yield _fact("From the cache", f"{_amount(estimate.cached_tokens, rough)} ({share:.1%})")
    else:
        yield _fact("From the cache", "not known" if estimate.providers else "none")
    if estimate.most_output_tokens is None:
        yield _fact("Output tokens", "no known limit: pass --max-tokens")
    elif estimate.most_output_tokens:
        sampled = estimate.counted_jobs < estimate.jobs
        yield _fact("Output tokens", f"up to {_amount(estimate.most_output_tokens, sampled)}")


def _cost(estimate: Estimate) -> str:
    least, most = (cost and _money(cost, _is_rough(estimate)) for cost in (estimate.least_cost, estimate.most_cost))
    unpriced = f"no price is set for {_names(estimate.unpriced)}" if estimate.unpriced else ""
    if unpriced and least == "0" and most in ("0", None):
        return unpriced
    about = "about " if _is_rough(estimate) else ""
    if most == least:
        text = f"{about}{least}"
    else:
        text = f"{about}{least} with no output" + (f", {most} with the longest answers" if most else "")
    return f"{text}; {unpriced}" if unpriced else text


def _faults(estimate: Estimate) -> Iterator[str]:
    if estimate.malformed:
        yield _fact("Malformed", f"{_some(estimate.malformed, 'row')}, which would fail")
        yield from (f"  {fault}" for fault in estimate.malformed_first)
    if estimate.invalid.rows:
        yield _fact("Invalid", f"{_found(estimate.invalid)}, which would fail")
        yield from (f"  {each.place}: {each.cause}" for each in estimate.invalid.first)
    if estimate.too_long.rows:
        yield _fact("Too long", f"{_found(estimate.too_long)}, which would fail")
        yield from (f"  {each.place}: {each.cause} {_remedy(each)}" for each in estimate.too_long.first)
    if estimate.truncated.rows:
        yield _fact("Truncated", _found(estimate.truncated))
        for each in estimate.truncated.first:
            yield f"  {each.place}: {each.cause} It will be cut to {each.truncated_tokens:,} tokens."
    if estimate.jobs and not (estimate.too_long.rows or estimate.truncated.rows):
        certain = not (estimate.unchecked_rows or estimate.guessed)
        yield _fact("Too long", "not known" if estimate.unknown_context else "none" if certain else "none found")


def _remedy(example: Example) -> str:
    if example.truncated_tokens is None:
        return "--truncate would not help."
    return f"--truncate would cut it to {example.truncated_tokens:,} tokens."


def _notes(estimate: Estimate) -> Iterator[str]:
    if estimate.counted_jobs < estimate.jobs:
        yield f"Tokens and cost are estimated from a sample of {_some(estimate.counted_jobs, 'job')}."
    if estimate.unchecked_rows:
        yield f"{_some(estimate.unchecked_rows, 'more row')} could be too long or invalid: too many to check each."
    for model, reason in list(estimate.guessed.items())[:_NAMED_MODELS]:
        yield f"The tokens of {model} are guessed, at four bytes each. {reason}"
    if estimate.unknown_context:
        yield f"The context length of {_names(estimate.unknown_context)} is not known, so no row is held against it."


def _is_rough(estimate: Estimate) -> bool:
    return estimate.counted_jobs < estimate.jobs or bool(estimate.guessed)


def _found(faults: Faults) -> str:
    if faults.estimated_rows <= faults.rows:
        return _some(faults.rows, "row")
    return f"{_amount(faults.estimated_rows, True)} rows ({faults.rows:,} found)"


def _fact(name: str, text: str) -> str:
    return f"{name:<16}{text}"


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _names(models: Sequence[str]) -> str:
    more = len(models) - _NAMED_MODELS
    return ", ".join(models[:_NAMED_MODELS]) + (f" and {more:,} more" if more > 0 else "")


def _amount(count: int, rough: bool) -> str:
    return f"about {_three_digits(Decimal(count)):,f}" if rough else f"{count:,}"


def _money(text: str, rough: bool) -> str:
    return f"{_three_digits(Decimal(text)):,f}" if rough else text


def _three_digits(number: Decimal) -> Decimal:
    return number.quantize(Decimal(1).scaleb(number.adjusted() - 2), ROUND_HALF_UP).normalize()


def _harmless(line: str) -> str:
    """A cell may hold escape sequences, or marks that reverse the text around them."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in line)
