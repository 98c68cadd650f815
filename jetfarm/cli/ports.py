"""Listening sockets, and what to say when one cannot be had."""

import contextlib
import errno
import ipaddress
import resource
import socket

from jetfarm.errors import JetfarmError

BACKLOG = 4096
OPEN_FILES = (1_048_576, 65_536, 10_240)  # macOS refuses more than its own ceiling, whatever the hard limit says


def bind_error(host: str, port: int, flag: str, error: OSError) -> JetfarmError:
    if error.errno == errno.EADDRINUSE:
        return JetfarmError(f"Port {port} is in use. Stop what is using it, or pass another {flag}.")
    return JetfarmError(f"Cannot listen on {host}:{port}: {error.strerror}.")


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    # With its protocol named, asyncio turns Nagle's algorithm off on each connection.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(BACKLOG)
    except (OSError, TypeError) as error:
        listener.close()
        cause = error if isinstance(error, OSError) else OSError(errno.EINVAL, "that is no host's name")
        raise bind_error(host, port, flag, cause) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def local_address(listener: socket.socket) -> tuple[str, int]:
    """Where this machine reaches it."""
    host, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port


def allow_many_connections() -> None:
    """Each is an open file, and the usual limit is 1,024, or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            if soft != resource.RLIM_INFINITY and wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
