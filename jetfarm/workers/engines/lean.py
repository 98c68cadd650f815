"""A model's tokenizer and limits without its weights, for a process that will start no engine."""

import importlib.util
import os
import sys

from jetfarm.errors import JetfarmError
from jetfarm.workers.engines.counting import Counter


def load_counter(source: str, encodes: bool, context_tokens: int | None) -> Counter:
    """Downloads only the tokenizer and the settings, if they are not here. Raises JetfarmError with the reason."""
    if not all(map(importlib.util.find_spec, ("transformers", "jinja2"))):
        raise JetfarmError("Counting them needs transformers, which comes with jetfarm's `torch` extra.")
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        # transformers imports torch wherever it finds it, which takes seconds and over 200 MB.
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from jetfarm.workers.engines.exact_counter import ExactCounter

    return ExactCounter(source, encodes, context_tokens)
