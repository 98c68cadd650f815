"""Alembic runs this file, on the connection that `upgrade` hands over."""

from alembic import context

from jetfarm.db.tables import REVISION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=REVISION_TABLE)
with context.begin_transaction():
    context.run_migrations()
