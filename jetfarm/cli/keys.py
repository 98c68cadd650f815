"""What `jetfarm keys` does and prints. It needs the farm's database, and no farm."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from jetfarm.cli.place import Place
from jetfarm.cli.reports import print_table
from jetfarm.db import keys
from jetfarm.db.database import Database
from jetfarm.errors import BadInput

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_LATEST_S = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


def expiry_s(text: str, now_s: float) -> int:
    """A span from now, or a moment. A date alone means its first second."""
    if span := re.fullmatch(r"([0-9]{1,12})([smhdw])", text):
        when_s = now_s + int(span[1]) * _UNIT_S[span[2]]
    else:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            forms = "a span such as 30m, 12h or 90d, or a time such as 2031-01-31 or 2031-01-31T17:00+01:00"
            raise BadInput(f"--expires takes {forms}, not {text[:40]!r}.") from None
        when_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not now_s < when_s <= _LATEST_S:
        raise BadInput(f"--expires {text} is {'too far off' if when_s > now_s else 'not in the future'}.")
    return int(when_s)


def create(
    place: Place, tenant: str | None, name: str, models: Sequence[str] | None, priority: str, expires: str | None
) -> None:
    now_s = time.time()
    expires_s = None if expires is None else expiry_s(expires, now_s)
    secret, key = keys.mint(tenant, now_s, name=name, models=models, priority=priority, expires_s=expires_s)
    if place.nats and not place.has_db():
        raise BadInput("Keys are kept in the farm's database, and not in NATS. Name it with --db.")
    if place.db_url() == place.default_db_url:
        place.make_home()
    with _opened(place, creating=True) as db:
        keys.add(db, key)
        first = keys.tally(db).created == 1
    print(secret, flush=True)
    _say(f"Created the key {key.id} for {_owner(key)}, in {db}. Keep it now: it cannot be shown again.")
    if first:
        _say("It is the first, so from now on this farm's gateways serve no request without a key.")


def show(place: Place, tenant: str | None, *, as_json: bool) -> None:
    found, now_s = [], time.time()
    if place.has_db():
        with _opened(place) as db:
            found = [key for key in keys.listed(db) if tenant in (None, key.tenant)]
    rows = [
        {
            "id": key.id,
            "tenant": key.tenant or None,
            "name": key.name,
            "state": key.state(now_s),
            "models": key.models,
            "priority": key.priority,
            "created": _moment(key.created_s),
            "expires": _moment(key.expires_s),
            "revoked": _moment(key.revoked_s),
        }
        for key in found
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        names = [name for name in rows[0] if name != "revoked"]
        shown = (row | {"models": ", ".join(key.models or ["all"])} for row, key in zip(rows, found, strict=True))
        shown = (
            row if row["tenant"] else row | {"tenant": "(operator)", "models": "", "priority": ""} for row in shown
        )
        print_table(names, (), ([row[name] or "-" for name in names] for row in shown))
    else:
        print("There are no keys. `jetfarm keys create --tenant NAME` makes one.")


def revoke(place: Place, id_or_secret: str) -> None:
    if not place.has_db():
        raise BadInput(f"There are no keys in {place.home}. Name the farm's --home or --db.")
    with _opened(place) as db:
        key = keys.revoke(db, id_or_secret, time.time())
    print(f"The key {key.id} of {_owner(key)} is revoked.")


def _owner(key: keys.Key) -> str:
    return "an operator" if key.tenant == keys.OPERATOR else f"the tenant {key.tenant!r}"


@contextlib.contextmanager
def _opened(place: Place, *, creating: bool = False) -> Iterator[Database]:
    with contextlib.closing(Database(place.db_url())) as db:
        if creating and db.is_sqlite:  # as a ledger would, so that a farm can have keys from its first moment
            db.migrate()
        db.check()
        yield db


def _moment(unix_s: int | None) -> str | None:
    return None if unix_s is None else datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _say(text: str) -> None:
    print(text, file=sys.stderr)
