"""`/healthz`, `/readyz` and `/metrics`, served from a thread on behalf of the event loop."""

import asyncio
import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from jetfarm.cli.ports import bind_error
from jetfarm.errors import JetfarmError
from jetfarm.metrics.exposition import CONTENT_TYPE, exposed
from jetfarm.metrics.samples import Sample

TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Health:
    trouble: str = ""  # empty when ready
    samples: Iterable[Sample] = ()


Probe = Callable[[bool], Coroutine[object, None, Health]]  # told whether samples are wanted


@contextlib.contextmanager
def serving(host: str, port: int, probe: Probe, flag: str = "--port") -> Iterator[str]:
    """Yields the server's URL."""
    loop = asyncio.get_running_loop()

    def ask(measured: bool) -> Health:
        future = asyncio.run_coroutine_threadsafe(probe(measured), loop)
        try:
            return future.result(TIMEOUT_S)
        except (JetfarmError, TimeoutError) as error:
            future.cancel()
            return Health(str(error) or "no answer in time")

    class Handler(BaseHTTPRequestHandler):
        timeout = TIMEOUT_S

        def do_GET(self) -> None:
            status, content_type, body = respond(self.path.partition("?")[0], ask)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: object) -> None:
            """A client that hangs up is no news."""

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise bind_error(host, port, flag, error) from None
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


def respond(path: str, ask: Callable[[bool], Health]) -> tuple[int, str, bytes]:
    text = "text/plain; charset=utf-8"
    if path == "/healthz":
        return 200, text, b"ok\n"
    if path == "/readyz":
        trouble = ask(False).trouble
        return (503 if trouble else 200), text, f"{trouble or 'ready'}\n".encode()
    if path == "/metrics":
        return 200, CONTENT_TYPE, exposed(ask(True).samples)
    return 404, text, b"This port serves /healthz, /readyz and /metrics.\n"
