"""The files of a NATS login, read before connecting so that a bad one is named."""

import re
import ssl
from pathlib import Path

import nkeys

from jetfarm.config import NatsSettings
from jetfarm.errors import BadInput


def tls_context(login: NatsSettings) -> ssl.SSLContext | None:
    if not (login.tls_ca or login.tls_cert):
        return None
    try:
        context = ssl.create_default_context(cafile=login.tls_ca)
    except OSError as error:
        raise _bad("tls_ca", login.tls_ca, error, "a certificate in PEM") from None
    if login.tls_cert:
        try:
            context.load_cert_chain(login.tls_cert, login.tls_key)
        except OSError as error:
            files = f"{login.tls_cert} and {login.tls_key}"
            raise _bad("tls_cert and tls_key", files, error, "a certificate and its key in PEM") from None
    return context


def check_key_files(login: NatsSettings) -> None:
    for setting, path, pattern, wanted in (
        ("nkey_seed", login.nkey_seed, rb"\A\s*(\S+)\s*\Z", "a seed and nothing else"),
        ("credentials", login.credentials, rb"(?s)USER JWT.*BEGIN USER NKEY SEED-+\s+(\S+)", "a user's JWT and seed"),
    ):
        if path:
            try:
                seed = re.search(pattern, Path(path).read_bytes())
                nkeys.from_seed(bytearray(seed[1] if seed else b""))
            except (OSError, ValueError, IndexError, nkeys.NkeysError) as error:
                raise _bad(setting, path, error, wanted) from None


def _bad(setting: str, path: str | None, error: Exception, wanted: str) -> BadInput:
    unreadable = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
    cause = getattr(error, "strerror", "") if unreadable else f"it must hold {wanted}"
    return BadInput(f"Cannot use {path} as the NATS login's {setting}: {cause}.")
