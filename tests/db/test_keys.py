from contextlib import closing
from datetime import date
from pathlib import Path

import pytest
from alembic import command

from jetfarm.db import bills, keys
from jetfarm.db.database import Database
from jetfarm.db.migrations import alembic_config
from jetfarm.db.sqlite import create_file
from jetfarm.errors import BadInput, JetfarmError
from tests.db.test_bills import ended


@pytest.fixture
def db(db_url):
    with closing(Database(db_url)) as database:
        yield database


def test_a_key_is_kept_without_its_secret_and_revoked_once(db):
    db.migrate()
    secret, key = keys.mint("Zoë", 100, name="ci", models=["a", "b,c", "a"], priority="bulk", expires_s=2**37)
    other_secret, other = keys.mint("Zoë", 101)
    for each in (key, other):
        keys.add(db, each)
    assert keys.listed(db) == [key, other]
    assert (key.models, other.models, key.digest) == (("a", "b,c"), None, keys.digest_of(secret))
    assert [key.state(now_s) for now_s in (2**37 - 1, 2**37)] == ["active", "expired"]
    with db.transaction() as connection:
        assert secret.removeprefix(key.id)[1:] not in str(connection.exec_driver_sql("SELECT * FROM api_keys").all())

    assert keys.revoke(db, key.id, 200).revoked_s == keys.revoke(db, secret, 300).revoked_s == 200
    assert ([each.state(400) for each in keys.listed(db)], keys.tally(db)) == (["revoked", "active"], (2, 1))
    for wrong in (other_secret[:-1], "sk-" + other_secret, "", keys.mint("a", 0)[0]):
        with pytest.raises(BadInput, match="jetfarm keys list") as caught:
            keys.revoke(db, wrong, 500)
        assert not wrong or wrong[-20:] not in str(caught.value)


@pytest.mark.parametrize(
    "wrong", [{"tenant": ""}, {"tenant": "a\0"}, {"name": "a\n"}, {"models": [""]}, {"models": map(str, range(257))}]
)
def test_a_key_with_a_bad_name_or_too_many_models_is_refused(wrong):
    with pytest.raises(BadInput):
        keys.mint(**{"tenant": "acme", "now_s": 0} | wrong)


def test_an_upgrade_from_before_keys_keeps_the_bills(db):
    if db.is_sqlite:
        create_file(Path(str(db)), 5)
    with db.transaction(write=True) as connection:
        config = alembic_config()
        config.attributes["connection"] = connection
        command.upgrade(config, "0002")
    bills.record(db, [ended(1)])
    with pytest.raises(JetfarmError, match=r"revision 0002.*jetfarm migrate"):
        db.check()
    db.migrate()
    db.check()
    keys.add(db, keys.mint("acme", 0)[1])
    assert (list(bills.bills_since(db, 0)), keys.tally(db)) == ([bills.bill_of(*ended(1))], (1, 0))


def test_a_range_of_days_includes_both_ends_and_nothing_else(db):
    db.migrate()
    moments = (bills.DAY_NS - 1, bills.DAY_NS, 3 * bills.DAY_NS - 1, 3 * bills.DAY_NS)
    bills.record(db, [ended(n, finished_ns=ns) for n, ns in enumerate(moments)])
    found = bills.usage(db, "day", first=date(1970, 1, 2), last=date(1970, 1, 3))
    assert [(row.group, row.jobs) for row in found] == [("1970-01-02", 1), ("1970-01-03", 1)]
    assert bills.usage(db, None, first=date.min, last=date.max)[0].jobs == 4
    assert bills.usage(db, "day", first=date.max) == bills.usage(db, "day", last=date.min) == []
