"""`/healthz`, `/readyz` and `/metrics`, served from a thread on behalf of the event loop."""

import asyncio
import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from jetfarm.cli.ports import bind_error
from jetfarm.errors import JetfarmError

TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Sample:
    name: str  # one that ends in `_total` is a counter
    value: float
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Health:
    trouble: str = ""  # empty when ready
    samples: Iterable[Sample] = ()


Probe = Callable[[], Coroutine[object, None, Health]]


@contextlib.contextmanager
def serving(host: str, port: int, probe: Probe) -> Iterator[str]:
    """Yields the server's URL."""
    loop = asyncio.get_running_loop()

    def ask() -> Health:
        future = asyncio.run_coroutine_threadsafe(probe(), loop)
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
        raise bind_error(host, port, "--port", error) from None
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


def respond(path: str, ask: Callable[[], Health]) -> tuple[int, str, bytes]:
    text = "text/plain; charset=utf-8"
    if path == "/healthz":
        return 200, text, b"ok\n"
    if path == "/readyz":
        trouble = ask().trouble
        return (503 if trouble else 200), text, f"{trouble or 'ready'}\n".encode()
    if path == "/metrics":
        registry = CollectorRegistry()
        registry.register(_Snapshot(ask()))
        return 200, CONTENT_TYPE_LATEST, generate_latest(registry)
    return 404, text, b"This port serves /healthz, /readyz and /metrics.\n"


class _Snapshot(Collector):
    def __init__(self, health: Health) -> None:
        self._health = health

    def collect(self) -> Iterable[Metric]:
        metrics: dict[str, Metric] = {}
        for sample in (Sample("ready", not self._health.trouble), *self._health.samples):
            name = f"jetfarm_{sample.name}"
            if name not in metrics:
                kind = "counter" if name.endswith("_total") else "gauge"
                metrics[name] = Metric(name.removesuffix("_total"), sample.name.replace("_", " "), kind)
            metrics[name].add_sample(name, dict(sample.labels), sample.value)
        return metrics.values()
