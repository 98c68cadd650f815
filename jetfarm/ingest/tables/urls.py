"""Fetching a URL's files through fsspec. Each is copied to disk once, so both passes read the same bytes."""

import contextlib
import errno
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import formats, listing
from jetfarm.ingest.tables.spool import Spool

SILENCE_S = 120

_WEB = ("http://", "https://")
_CHAIN = re.compile(r"::(?=[\w+.-]+://)")
_USER = re.compile(r"(?<=://)(?:[^/]*@|[^/:@]*:(?!\d*(?:/|$)).*@)")  # a password may hold a slash
_QUERY = re.compile(r"#.*|\?(?=.*=).*", re.DOTALL)  # elsewhere than on the web, a bare ? is a wildcard


def shown(url: str) -> str:
    """Without the user, the password and the query, where signatures and tokens go."""
    url = _QUERY.sub("", "::".join(_USER.sub("", link) for link in _CHAIN.split(url)))
    return url.partition("?")[0] if url.lower().startswith(_WEB) else url


def fetch(url: str, spool: Spool) -> tuple[str, bool, list[tuple[str, Callable[[], BinaryIO]]]]:
    """The source's name, whether it is a folder, and each file with its name."""
    name = shown(url)
    try:
        import fsspec
    except ImportError:
        raise formats.missing_extra("Reading a URL") from None
    web = url.lower().startswith(_WEB)
    with _explained(name):
        system, path = fsspec.core.url_to_fs(url, **(_web_settings() if web else {}))
        if web:
            bare = path.partition("?")[0]
            in_folder, pattern = bare.endswith("/") and bare == path, "*" in bare
        else:
            single = system.isfile(path)
            in_folder = not single and system.isdir(path)
            pattern = not single and not in_folder and listing.has_wildcard(path)
        names = {path: name}
        if in_folder or pattern:
            paths = listing.in_order(_listed(system, path, pattern=pattern), name)
            scheme = url.partition("://")[0]
            names = {each: shown(each if "://" in each else f"{scheme}://{each.lstrip('/')}") for each in paths}
    files = [
        (part, spool.keep(functools.partial(_copy, system, each, part, web), part)) for each, part in names.items()
    ]
    return name, in_folder, files


def _web_settings() -> dict[str, object]:
    try:
        import aiohttp
    except ImportError:
        raise formats.missing_extra("Reading a URL") from None
    # aiohttp would end any download after five minutes, and unpack gzip with no limit.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=SILENCE_S, sock_read=SILENCE_S)
    client = {"timeout": timeout, "auto_decompress": False, "trust_env": True, "headers": {"Accept-Encoding": "gzip"}}
    return {"client_kwargs": client}


def _listed(system: Any, path: str, *, pattern: bool) -> Iterator[str]:
    root = re.split(r"[*?[]", path)[0].rpartition("/")[0] if pattern else path.rstrip("/")
    matches = system.glob(path, detail=True) if pattern else {path: {"type": "directory"}}
    for match, about in matches.items():
        for each in system.find(match, on_error="raise") if about["type"] == "directory" else [match]:
            # A server's index links to itself, sorted in other ways.
            if "/?" not in each and not any(map(listing.is_skipped, each.removeprefix(root).split("/"))):
                yield each


def _copy(system: Any, path: str, name: str, web: bool, file: IO[bytes]) -> None:
    with _explained(name):
        if web:
            system.get_file(path, file)  # one request, and no need of ranges
        else:
            with system.open(path, "rb") as remote:
                shutil.copyfileobj(remote, file, 1024 * 1024)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Each file system has exceptions of its own, and their texts may quote the URL whole."""
    try:
        yield
    except BadInput:
        raise
    except ImportError as error:
        raise BadInput(f"{name} needs a package that is not installed: {error}") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BadInput(f"{name} cannot be read: {_cause(error)}. Check the address and your credentials.") from None


def _cause(error: Exception) -> str:
    if status := getattr(error, "status", None):
        return f"the server answered {status}"
    if isinstance(error, FileNotFoundError):
        return "nothing is there"
    if isinstance(error, ValueError) and str(error).startswith("Protocol not known"):
        return "fsspec knows no such protocol"
    if isinstance(error, ConnectionError) or isinstance(getattr(error, "os_error", None), ConnectionError):
        return os.strerror(getattr(error, "errno", None) or errno.ECONNRESET).lower()
    return type(error).__name__
