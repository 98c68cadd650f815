"""Add the gateway's keys."""

from alembic import op
from sqlalchemy import BigInteger, Column, PrimaryKeyConstraint, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "api_keys",
        Column("id", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("tenant", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("models", Text),
        Column("priority", Text, nullable=False),
        Column("created_s", BigInteger, nullable=False),
        Column("expires_s", BigInteger),
        Column("revoked_s", BigInteger),
        PrimaryKeyConstraint("id", name="api_keys_pkey"),
    )
