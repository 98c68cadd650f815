"""The schema as the code expects it. A change here needs a migration and a new `REVISION`."""

from sqlalchemy import BigInteger, Column, Index, MetaData, PrimaryKeyConstraint, Table, Text

# The newest migration. Revisions count up, so that telling older from newer needs no Alembic.
REVISION = "0004"
# Not Alembic's default name: the database may hold another application's migrations too.
REVISION_TABLE = "jetfarm_revision"

metadata = MetaData()

bills = Table(
    "bills",
    metadata,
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
    # Prices are nanos for a million tokens.
    Column("input_price", BigInteger, nullable=False),
    Column("cached_input_price", BigInteger, nullable=False),
    Column("output_price", BigInteger, nullable=False),
    Column("cost_nanos", BigInteger, nullable=False),
    Column("worker", Text, nullable=False),
    Column("worker_us", BigInteger, nullable=False),
    # Since the Unix epoch, so UTC whatever the time zone of the server or the session.
    Column("finished_ns", BigInteger, nullable=False),
    # `model` is the name that the job gave, so perhaps an alias. These are empty if no model, or no provider, ran it.
    Column("served_model", Text, nullable=False, server_default=""),
    Column("provider", Text, nullable=False, server_default=""),
    # After retention a key names a new job; its JOBS timestamp tells the two apart.
    PrimaryKeyConstraint("key", "queued_ns", name="bills_pkey"),
    Index("bills_by_run", "run", "tenant"),
    Index("bills_by_finish", "finished_ns"),
)

# A row for each worker that has a configured cost. `bills.worker` names it.
shifts = Table(
    "shifts",
    metadata,
    Column("worker", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("provider", Text, nullable=False),
    Column("hourly_cost", BigInteger, nullable=False),  # nanos
    Column("input_cost", BigInteger, nullable=False),  # nanos for a million tokens
    Column("output_cost", BigInteger, nullable=False),
    Column("started_ns", BigInteger, nullable=False),
    Column("seen_ns", BigInteger, nullable=False),
    PrimaryKeyConstraint("worker", name="shifts_pkey"),
)

# A row is added, and later perhaps revoked. Nothing else changes it, and none is deleted.
api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, nullable=False),
    Column("digest", Text, nullable=False),  # SHA-256 of the key, which is not kept
    Column("tenant", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("models", Text),  # a JSON list; null allows all
    Column("priority", Text, nullable=False),  # the highest
    Column("created_s", BigInteger, nullable=False),
    Column("expires_s", BigInteger),
    Column("revoked_s", BigInteger),
    PrimaryKeyConstraint("id", name="api_keys_pkey"),
)
