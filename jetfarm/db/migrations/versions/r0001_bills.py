"""Create the bills."""

from alembic import op
from sqlalchemy import BigInteger, Column, PrimaryKeyConstraint, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "bills",
        Column("key", Text, nullable=False),
        Column("queued_ns", BigInteger, nullable=False),
        Column("job_id", Text, nullable=False),
        Column("tenant", Text, nullable=False),
        Column("run", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("priority", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("error_code", Text),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("cached_tokens", BigInteger, nullable=False),
        Column("completion_tokens", BigInteger, nullable=False),
        Column("input_price", BigInteger, nullable=False),
        Column("cached_input_price", BigInteger, nullable=False),
        Column("output_price", BigInteger, nullable=False),
        Column("cost_nanos", BigInteger, nullable=False),
        Column("worker", Text, nullable=False),
        Column("worker_us", BigInteger, nullable=False),
        Column("finished_ns", BigInteger, nullable=False),
        PrimaryKeyConstraint("key", "queued_ns", name="bills_pkey"),
    )
    op.create_index("bills_by_run", "bills", ["run", "tenant"])
    op.create_index("bills_by_finish", "bills", ["finished_ns"])
