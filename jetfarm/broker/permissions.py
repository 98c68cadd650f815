"""The nats-server settings under which a tenant can neither publish nor read as another.

Subject permissions alone are not enough: the server sends an answer to whatever reply subject a request names,
unchecked. So each tenant has an account of its own, where its answers stay, and imports only its own subjects.
"""

import json
from collections.abc import Iterable, Iterator

from jetfarm.broker.overview import LEDGER
from jetfarm.errors import BadInput
from jetfarm.protocol.subjects import Subjects, escape

ROLES_USER = "jetfarm"
API = "$JS.API"
# The server itself answers `$JS.API` in every account, so a tenant's calls are renamed before they are imported.
IMPORTED_API = "$JETFARM.API"

_HEAD = f"""\
# Written by `jetfarm permissions`. Include it in nats-server's configuration, and give the server the
# passwords, or their bcrypt hashes, in these environment variables. It parses each as a setting, so keep
# quotes inside the value: JETFARM_PASSWORD='"3k9..."'
accounts {{
  JETFARM {{
    jetstream: enabled
    users: [{{user: {ROLES_USER}, password: $JETFARM_PASSWORD}}]
    exports: [
      {{service: "PREFIX.>"}}
      {{service: "{API}.>", response_type: stream}}
      {{service: "$JS.FC.>"}}
      {{service: "$O.>"}}
      {{stream: "PREFIX.>"}}
    ]
  }}"""


def accounts(names: Subjects, tenants: Iterable[str]) -> str:
    blocks = [line for tenant in tenants for line in _account(names, tenant)]
    return "\n".join([_HEAD.replace("PREFIX", names.prefix), *blocks, "}\n"])


def _account(names: Subjects, tenant: str) -> Iterator[str]:
    if tenant == ROLES_USER:
        raise BadInput(f"A tenant cannot be named {ROLES_USER!r}: that is the roles' own user.")
    token, bucket = escape(tenant), names.bucket(tenant)
    word = token.replace("-", "_2D")
    subjects = [names.under(topic, "*.*", token) for topic in ("jobs", "wake", "why", "about")]
    subjects += [names.under(topic, token, "*") for topic in ("cancel", "cursor")]
    subjects += [
        names.under("progress", token),
        names.bucket_request(tenant),
        f"$O.{bucket}.>",
        f"$JS.FC.OBJ_{bucket}.>",
    ]
    heard = [names.under(topic, token, ">") for topic in ("done", "tokens", "inbox")]
    # Readers' consumers have names that nobody can guess. The ledger's is the one that anybody can.
    ledger = f"{names.results_stream}.{LEDGER}"
    denied = [f"CONSUMER.CREATE.{ledger}.>", f"CONSUMER.DELETE.{ledger}", f"CONSUMER.MSG.NEXT.{ledger}"]

    yield f"  TENANT_{word} {{"
    yield "    users: [{"
    yield f"      user: {json.dumps(tenant, ensure_ascii=False)}, password: $JETFARM_PASSWORD_{word}"
    yield "      permissions {"
    yield "        publish {"
    yield f"          allow: {json.dumps([*subjects, f'{IMPORTED_API}.>'])}"
    yield f"          deny: {json.dumps([f'{IMPORTED_API}.{verb}' for verb in denied])}"
    yield "        }"
    yield f"        subscribe {{allow: {json.dumps(heard)}}}"
    yield "      }"
    yield "    }]"
    yield f'    mappings {{"{API}.>": "{IMPORTED_API}.>"}}'
    yield "    imports: ["
    for subject in subjects:
        yield f'      {{service: {{account: JETFARM, subject: "{subject}"}}}}'
    for verb in _verbs(names, token, f"OBJ_{bucket}"):
        yield f'      {{service: {{account: JETFARM, subject: "{API}.{verb}"}}, to: "{IMPORTED_API}.{verb}"}}'
    for subject in heard:
        yield f'      {{stream: {{account: JETFARM, subject: "{subject}"}}}}'
    yield "    ]"
    yield "  }"


def _verbs(names: Subjects, token: str, objects: str) -> Iterator[str]:
    """Only the calls whose subject says what they read: in the others it stands in the body, beyond permissions."""
    for stream, topic in ((names.results_stream, "results"), (names.tokens_stream, "log")):
        yield f"DIRECT.GET.{stream}.{names.under(topic, token)}.>"
        yield f"CONSUMER.CREATE.{stream}.*.{names.under(topic, token)}.>"
        yield f"CONSUMER.MSG.NEXT.{stream}.*"
        yield f"CONSUMER.DELETE.{stream}.*"
    yield f"DIRECT.GET.{names.cursors_stream}.{names.under('cursor', token)}.*"
    yield f"DIRECT.GET.{names.cursors_stream}.{names.horizon}"
    for verb in ("STREAM.INFO", "STREAM.MSG.GET", "STREAM.PURGE", "CONSUMER.CREATE"):
        yield f"{verb}.{objects}"
    yield f"CONSUMER.CREATE.{objects}.>"
    yield f"CONSUMER.DELETE.{objects}.*"
