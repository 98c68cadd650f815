"""Keep how long each worker ran, and at what cost."""

from alembic import op
from sqlalchemy import BigInteger, Column, PrimaryKeyConstraint, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "shifts",
        Column("worker", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("provider", Text, nullable=False),
        Column("hourly_cost", BigInteger, nullable=False),
        Column("input_cost", BigInteger, nullable=False),
        Column("output_cost", BigInteger, nullable=False),
        Column("started_ns", BigInteger, nullable=False),
        Column("seen_ns", BigInteger, nullable=False),
        PrimaryKeyConstraint("worker", name="shifts_pkey"),
    )
