"""The gateway's keys: making, listing and revoking them. Only a key's digest is stored."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import func, insert, select, update

from jetfarm.db.database import Database
from jetfarm.db.tables import api_keys
from jetfarm.errors import BadInput
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import PRIORITIES, check_name

MOST_MODELS = 256  # that one key lists
OPERATOR = ""  # in place of a tenant, none of which can have that name

# A key begins with its id, so whoever finds one can tell which it is. The rest is 192 random bits.
_ID = re.compile(r"jf-[0-9a-f]{12}")
_SECRET = re.compile(rf"({_ID.pattern})-[0-9a-f]{{48}}")


@dataclass(frozen=True, slots=True)
class Key:
    """A row of `api_keys`. Times are Unix seconds."""

    id: str
    digest: str
    tenant: str
    name: str
    models: tuple[str, ...] | None  # None allows all
    priority: str  # the highest
    created_s: int
    expires_s: int | None = None
    revoked_s: int | None = None

    def state(self, now_s: float) -> Literal["active", "expired", "revoked"]:
        if self.revoked_s is not None:
            return "revoked"
        return "expired" if self.expires_s is not None and self.expires_s <= now_s else "active"


class Tally(NamedTuple):
    """Both only grow, so an equal tally means equal keys."""

    created: int
    revoked: int


def is_well_formed(secret: str) -> bool:
    return _SECRET.fullmatch(secret) is not None


def digest_of(secret: str) -> str:
    """A slow hash would add nothing: the key is random, and too long to guess."""
    return hashlib.sha256(secret.encode()).hexdigest()


def mint(
    tenant: str | None,
    now_s: float,
    *,
    name: str = "",
    models: Sequence[str] | None = None,
    priority: str = PRIORITIES[0],
    expires_s: int | None = None,
) -> tuple[str, Key]:
    """A new key, and the row to `add` for it. With no tenant it is an operator's."""
    tenant = OPERATOR if tenant is None else check_name("tenant", tenant, limits.TENANT_BYTES)
    check_name("key's name", name, limits.NAME_BYTES, may_be_empty=True)
    allowed = None if models is None else tuple({check_name("model", each, limits.MODEL_BYTES): 0 for each in models})
    if allowed is not None and len(allowed) > MOST_MODELS:
        raise BadInput(f"A key lists at most {MOST_MODELS} models. Leave the list out to allow all.")
    key_id = f"jf-{secrets.token_hex(6)}"
    secret = f"{key_id}-{secrets.token_hex(24)}"
    return secret, Key(key_id, digest_of(secret), tenant, name, allowed, priority, int(now_s), expires_s)


def add(db: Database, key: Key) -> None:
    models = None if key.models is None else json.dumps(key.models)
    with db.transaction(write=True) as connection:
        connection.execute(insert(api_keys).values(asdict(key) | {"models": models}))


def revoke(db: Database, id_or_secret: str, now_s: float) -> Key:
    """Revoking a key again changes nothing. No message repeats what may be a key."""
    found = _ID.match(id_or_secret)
    if not found or not (found[0] == id_or_secret or is_well_formed(id_or_secret)):
        raise BadInput("That is neither a key nor a key's id. `jetfarm keys list` shows the ids.")
    named = api_keys.c.id == found[0]
    with db.transaction(write=True) as connection:
        connection.execute(update(api_keys).where(named, api_keys.c.revoked_s.is_(None)).values(revoked_s=int(now_s)))
        row = connection.execute(select(api_keys).where(named)).one_or_none()
    if row is None:
        raise BadInput(f"The database {db} has no key {found[0]}. `jetfarm keys list` shows the ids.")
    return _loaded(row)


def listed(db: Database) -> list[Key]:
    """Every key that was ever created, oldest first."""
    with db.transaction() as connection:
        rows = connection.execute(select(api_keys).order_by(api_keys.c.created_s, api_keys.c.id)).all()
    return list(map(_loaded, rows))


def tally(db: Database) -> Tally:
    with db.transaction() as connection:
        return Tally(*connection.execute(select(func.count(), func.count(api_keys.c.revoked_s))).one())


def _loaded(row: Any) -> Key:
    return Key(**row._asdict() | {"models": None if row.models is None else tuple(json.loads(row.models))})
