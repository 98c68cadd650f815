import subprocess
import sys
import time
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from jetfarm.db.bills import usage
from jetfarm.db.database import Database, DatabaseUnavailable
from jetfarm.db.migrations import alembic_config
from jetfarm.db.tables import REVISION, REVISION_TABLE, metadata
from jetfarm.errors import BadInput, JetfarmError
from tests.postgres import PASSWORD, Postgres


@pytest.fixture
def db(db_url):
    with closing(Database(db_url)) as database:
        yield database


def set_revision(db, revision):
    with db.transaction(write=True) as connection:
        connection.exec_driver_sql(f"UPDATE {REVISION_TABLE} SET version_num = '{revision}'")


def test_migrations_build_the_declared_tables(db):
    db.migrate()
    db.migrate()
    db.check()
    with db.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": REVISION_TABLE})
        assert compare_metadata(context, metadata) == []
        for name, table in metadata.tables.items():  # Alembic does not compare primary keys
            found = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert found == table.primary_key.columns.keys()


def test_revisions_count_up_to_the_declared_one():
    revisions = [script.revision for script in ScriptDirectory.from_config(alembic_config()).walk_revisions()]
    assert revisions == [f"{number:04}" for number in range(int(REVISION), 0, -1)]


def test_processes_may_race_to_migrate(db, db_url):
    code = (
        "import sys, jetfarm.db.migrations; from jetfarm.db.database import Database\n"
        "db = Database(sys.argv[1]); print(flush=True); sys.stdin.read(); db.migrate(); db.check()"
    )
    command = [sys.executable, "-c", code, db_url]
    racers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(4)]
    for racer in racers:
        with racer.stdout:
            racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 4
    assert usage(db, None)[0].jobs == 0


def test_a_missing_schema_asks_for_migrate_and_creates_no_file(db, tmp_path):
    for call in (db.check, lambda: usage(db, None)):
        with pytest.raises(JetfarmError, match="jetfarm migrate"):
            call()
    assert list(tmp_path.iterdir()) == []


def test_an_older_schema_asks_for_migrate(db):
    db.migrate()
    set_revision(db, "0000")
    with pytest.raises(JetfarmError, match=r"revision 0000.*jetfarm migrate"):
        db.check()


def test_a_newer_schema_asks_for_a_newer_jetfarm(db):
    db.migrate()
    set_revision(db, "9999")
    for call in (db.check, db.migrate):
        with pytest.raises(JetfarmError, match="too old"):
            call()


def test_a_failed_transaction_leaves_nothing(db):
    def fail_midway():
        with db.transaction(write=True) as connection:
            connection.exec_driver_sql("DROP TABLE bills")
            raise KeyError

    db.migrate()
    with pytest.raises(KeyError):
        fail_midway()
    assert usage(db, None)[0].jobs == 0


def test_a_held_lock_times_out_and_the_next_call_succeeds(db, db_url):
    db.migrate()
    with closing(Database(db_url, timeout_s=0.5)) as waiter:
        with db.transaction(write=True) as holder:
            holder.exec_driver_sql(f"UPDATE {REVISION_TABLE} SET version_num = version_num")
            with pytest.raises(DatabaseUnavailable):
                set_revision(waiter, REVISION)
        set_revision(waiter, REVISION)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "bills.db",
        "sqlite://",
        "sqlite://bills.db",
        "sqlite:///:memory:",
        "mysql://me:hunter2@127.0.0.1/bills",
        "postgresql://me:hunter2@127.0.0.1:port/bills",
        "postgresql://me:a@hunter2@127.0.0.1/bills",
    ],
)
def test_a_bad_url_is_bad_input_and_is_not_repeated(url):
    with pytest.raises(BadInput) as caught:
        Database(url)
    assert "hunter2" not in str(caught.value)


def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    path = tmp_path / "notes #1.txt"
    path.write_text("Not a database. " * 100)
    with closing(Database(f"sqlite:///{path}")) as db:
        for call in (db.check, db.migrate):
            with pytest.raises(JetfarmError, match=r"notes #1\.txt.*not a database"):
                call()
    assert path.read_text() == "Not a database. " * 100


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg"])
def test_other_postgres_schemes_work(postgres, scheme):
    with closing(Database(postgres.new_database().replace("postgresql", scheme, 1))) as db:
        db.migrate()
        assert usage(db, None)[0].jobs == 0


def test_a_wrong_password_is_reported_but_not_shown(postgres):
    url = postgres.new_database()
    for wrong in (url.replace(PASSWORD, "hunter2"), url.replace(f":{PASSWORD}", "") + "?password=hunter2"):
        with closing(Database(wrong)) as db, pytest.raises(DatabaseUnavailable, match="authentication") as caught:
            db.check()
        assert "hunter2" not in str(caught.value)


def test_an_encoding_that_cannot_hold_every_name_is_refused(postgres):
    with closing(Database(postgres.new_database("LATIN1"))) as db, pytest.raises(JetfarmError, match="LATIN1"):
        db.migrate()


@pytest.mark.parametrize("immediate", [False, True])
def test_calls_fail_while_the_server_is_down_and_succeed_once_it_is_back(immediate):
    with Postgres() as server, closing(Database(server.new_database())) as db:
        db.migrate()
        server.stop(immediate)
        for _ in ("the open connection", "a new one"):
            with pytest.raises(DatabaseUnavailable) as caught:
                db.check()
            assert "\n" not in str(caught.value)
        server.start()
        db.check()


def test_a_frozen_server_times_out_and_is_used_again_when_it_thaws():
    with Postgres() as server, closing(Database(server.new_database(), timeout_s=2)) as db:
        db.migrate()
        with server.frozen():
            for cause in ("no answer", "timeout"):  # the open connection, then a new one
                started_s = time.monotonic()
                with pytest.raises(DatabaseUnavailable, match=cause):
                    usage(db, None)
                assert time.monotonic() - started_s < 10
        assert usage(db, None)[0].jobs == 0
