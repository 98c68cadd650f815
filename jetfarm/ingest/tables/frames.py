"""Data that is already in Python, as a table. A library is imported only for data that is its own."""

import sys
from collections.abc import Iterable, Mapping
from os import PathLike

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.frames_base import Frame
from jetfarm.ingest.tables.frames_dicts import Dicts

__all__ = ["Frame", "adopt"]


def adopt(data: object) -> Frame:
    if _is(data, "pandas", "DataFrame"):
        from jetfarm.ingest.tables.frames_pandas import PandasFrame

        return PandasFrame(data)
    if _is(data, "polars", "DataFrame", "LazyFrame"):
        from jetfarm.ingest.tables.frames_polars import PolarsFrame

        return PolarsFrame(data)
    if _is(data, "pyarrow", "Table", "RecordBatch"):
        from jetfarm.ingest.tables.frames_arrow import ArrowFrame

        return ArrowFrame(data)
    if _is(data, "datasets", "Dataset"):
        from jetfarm.ingest.tables.frames_arrow import DatasetFrame

        return DatasetFrame(data)
    if isinstance(data, Mapping) and _is(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        split = str(next(iter(data), "train"))
        raise BadInput(f"The data is a {type(data).__name__}, which holds splits. Pass one of them: data[{split!r}].")
    if _is(data, "pandas", "Series") or _is(data, "polars", "Series"):
        raise BadInput("The data is a Series, and rows need named columns. Pass data.to_frame().")
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping | PathLike):
        return Dicts(data)
    raise BadInput(
        f"The data is of type {type(data).__name__}. Pass a list of dicts, a pandas or Polars frame, an Arrow table "
        "or a Hugging Face Dataset."
    )


def _is(data: object, library: str, *classes: str) -> bool:
    """A library that nobody has imported cannot have made the data. The user's own module may bear its name."""
    found = (getattr(sys.modules.get(library), name, None) for name in classes)
    return any(isinstance(kind, type) and isinstance(data, kind) for kind in found)
