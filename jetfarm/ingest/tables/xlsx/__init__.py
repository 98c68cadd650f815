"""Excel workbooks, on the standard library's zip and XML parsers.

The libraries each miss a promise. openpyxl holds every shared string in memory and cannot tell an unsaved formula from
an empty cell; calamine holds the whole sheet and hides number formats; XlsxWriter rounds floats to 16 digits and cuts
long text. The tests read and write with openpyxl and XlsxWriter, so that we do not only agree with ourselves.
"""

from jetfarm.ingest.tables.xlsx.table import read
from jetfarm.ingest.tables.xlsx.writer import output

__all__ = ["output", "read"]
