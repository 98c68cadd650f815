"""Three nats-servers whose routes pass through relays, so that a node can be cut off from the others."""

import asyncio
import contextlib
import json
import shutil
import threading
import urllib.request

import uvloop

from tests.servers import NatsServer, free_port, until


class _Pipe(asyncio.Protocol):
    """One end of a relayed connection."""

    def __init__(self, relay, other=None):
        self._relay, self._other = relay, other
        self._early = b""

    def connection_made(self, transport):
        self.transport = transport
        self._relay.transports.add(transport)
        if self._other is None:
            self._joining = asyncio.ensure_future(self._join())

    async def _join(self):
        loop = asyncio.get_running_loop()
        try:
            _, self._other = await loop.create_connection(lambda: _Pipe(self._relay, self), "127.0.0.1", self._relay.to)
        except OSError:
            self.transport.close()
        else:
            self.data_received(self._early)
            if self.transport.is_closing():
                self._other.transport.close()

    def data_received(self, data):
        if self._other is None:
            self._early += data
        elif not self._relay.cut and not self._other.transport.is_closing():
            self._other.transport.write(data)

    def connection_lost(self, _):
        self._relay.transports.discard(self.transport)
        if self._other and not self._relay.cut:
            self._other.transport.close()


class _Relay:
    """While it is cut, bytes vanish and neither end is told."""

    def __init__(self, to):
        self.port, self.to = free_port(), to
        self.cut = False
        self.transports = set()

    def mend(self):
        for transport in list(self.transports):
            transport.abort()
        self.cut = False


class Cluster:
    def __init__(self, folder):
        ports = [free_port() for _ in range(3)]
        # One route a pair. Servers cannot tell that two relays join the same pair, and would keep making a second.
        self._relays = {pair: _Relay(ports[pair[1]]) for pair in ((0, 1), (1, 2), (2, 0))}
        self._monitors = [free_port() for _ in range(3)]
        self.nodes = []
        for number in range(3):
            routes = [f"nats://127.0.0.1:{relay.port}" for pair, relay in self._relays.items() if pair[0] == number]
            # It advertises a port where nothing listens, or gossip would find a way around the relays.
            config = f"""
                server_name: n{number}
                http: "127.0.0.1:{self._monitors[number]}"
                cluster {{
                    name: farm, listen: "127.0.0.1:{ports[number]}", advertise: "127.0.0.1:{free_port()}"
                    routes: {json.dumps(routes)}
                }}
            """
            self.nodes.append(NatsServer(folder / f"nats-{number}", config))
        self.url = ",".join(node.url for node in self.nodes)
        self._stack = contextlib.ExitStack()

    async def __aenter__(self):
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        for relay in self._relays.values():
            serving = self._loop.create_server(lambda relay=relay: _Pipe(relay), "127.0.0.1", relay.port)
            server = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(serving, self._loop))
            self._stack.callback(self._loop.call_soon_threadsafe, server.close)
        for node in self.nodes:
            self._stack.enter_context(node)
        await self.until_whole()
        return self

    async def __aexit__(self, *_):
        self._stack.close()

    @contextlib.contextmanager
    def cut_off(self, node):
        """Its clients stay connected to it."""
        relays = [relay for pair, relay in self._relays.items() if self.nodes.index(node) in pair]
        for relay in relays:
            relay.cut = True
        try:
            yield
        finally:
            for relay in relays:
                self._loop.call_soon_threadsafe(relay.mend)

    def replace(self, node):
        """Bring the node back with an empty store, so that it copies the others."""
        node.kill()
        shutil.rmtree(node.folder / "jetstream")
        node.start()

    def streams(self, node):
        """What that node says of each stream, by name."""
        report = self._monitor(node, "jsz?streams=true") or {}
        return {
            s["name"]: s for account in report.get("account_details") or () for s in account.get("stream_detail") or ()
        }

    def _last_seqs(self):
        """Each stream's last sequence on each node."""
        reports = [{name: s["state"]["last_seq"] for name, s in self.streams(node).items()} for node in self.nodes]
        return {name: [report.get(name, -1) for report in reports] for name in set().union(*reports)}

    def _monitor(self, node, path):
        try:
            with urllib.request.urlopen(
                f"http://127.0.0.1:{self._monitors[self.nodes.index(node)]}/{path}", timeout=5
            ) as r:
                return json.load(r)
        except OSError:
            return None

    def whole(self):
        """Every node knows the leaders, and the leader of each stream finds its replicas current."""
        led = set()
        for number, node in enumerate(self.nodes):
            if not ((self._monitor(node, "jsz") or {}).get("meta_cluster") or {}).get("leader"):
                return False
            streams = self.streams(node)
            for name, stream in streams.items():
                group = stream.get("cluster", {})
                if group.get("leader") == f"n{number}" and all(peer["current"] for peer in group.get("replicas", ())):
                    led.add(name)
        return led >= streams.keys()

    async def until_whole(self, timeout_s=120):
        await until(lambda: asyncio.to_thread(self.whole), timeout_s)
        # A replica counts as current while it is still copying a snapshot.
        reached = {name: max(seqs) for name, seqs in (await asyncio.to_thread(self._last_seqs)).items()}

        def behind():
            return {name: seqs for name, seqs in self._last_seqs().items() if min(seqs) < reached.get(name, 0)}

        try:
            await until(lambda: asyncio.to_thread(lambda: not behind()), timeout_s)
        except AssertionError:
            raise AssertionError(
                f"A replica did not catch up in {timeout_s} s. The last sequences, by node: {behind()}. "
                "See docs/promises.md#old-clusters."
            ) from None
