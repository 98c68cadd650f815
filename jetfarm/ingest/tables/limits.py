"""Every size that reading a table bounds. docs/formats.md lists them."""

from jetfarm.protocol import limits

CELL_BYTES = limits.BODY_BYTES  # in CSV and TSV; no job could carry more
ROW_BYTES = 4 * limits.BODY_BYTES  # JSON's escapes make text longer
CELL_LINES = 1_000_000
FRAME_BYTES = 16 * 1024 * 1024  # a JSON object laid out by columns, which cannot be streamed
COLUMNS = 16_384  # as in a spreadsheet
NESTING = 100
PARTS = 100_000

# Text shrinks some 3 to 20 times, rows that repeat a long prompt up to about 150, and a run of one byte 1,030.
GZIP_RATIO = 200
GZIP_FREE_BYTES = 64 * 1024 * 1024  # below this, any ratio will do
