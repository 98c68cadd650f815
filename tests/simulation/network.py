"""Core NATS: subjects, subscriptions and a client for each process, over links that lose, delay and repeat."""

import hashlib
import itertools
from collections import namedtuple
from types import SimpleNamespace

Weather = namedtuple("Weather", "lost late repeated", defaults=(0.0, 0.0, 0.0))  # the chance for each message

MOST_LATE_S = 4.0


class Message(namedtuple("Message", "subject data reply headers", defaults=(b"", "", None))):
    @property
    def status(self):
        return (self.headers or {}).get("Status", "")

    @property
    def head(self):
        """Only a trace context is read from it, and simulated jobs have none."""
        return b""


class Network:
    def __init__(self, loop, rng, counts, trace):
        self.weather = Weather()
        self.jetstream = None
        self.clients = {}  # by process
        self.taps = []  # each is called with the sender and every message that a client sends
        self.quiet_s = 0.0  # when the last late message arrives
        self.fingerprint = hashlib.sha256()  # of all that the server has received, and when
        # The farm publishes jobs to an old cluster with no message id, so every repeat of one is stored.
        shape = rng.random()
        self.clustered = shape < 1 / 3
        self.standalone = shape > 2 / 3  # and between the two a current cluster, whose replicas may lag
        self.loop = loop
        self._rng = rng
        self._counts = counts
        self._trace = trace
        self._subscriptions = {}

    def new_client(self):
        client = self.clients[self.loop.process] = Client(self, self._rng.choice((0.0003, 0.002, 0.015)))
        return client

    def subscribe(self, subscription):
        self._subscriptions.setdefault(subscription.pattern, []).append(subscription)

    def unsubscribe(self, subscription):
        self._subscriptions[subscription.pattern].remove(subscription)

    def listeners(self, subject):
        """The farm subscribes with wildcards only at the end, and at most three."""
        found, stars = [], ""
        for _ in range(4):
            for subscription in self._subscriptions.get(subject + stars, ()):
                if subscription.client.known:
                    found.append(subscription)
            subject, stars = subject.rpartition(".")[0], stars + ".*"
        return found

    def send_up(self, client, message):
        for tap in self.taps:
            tap(client.process, message)
        for delay_s in self._delays(client, message):
            self.loop.after(delay_s, self._receive, client.process, message)

    def send_down(self, to, message):
        """Returns whether anyone listens. A consumer's delivery goes `to` an inbox under its own subject."""
        listeners = self.listeners(to)
        for subscription in listeners:
            client = subscription.client
            for delay_s in self._delays(client, message) if client.reachable else ():
                self.loop.after(delay_s, subscription.deliver, message, process=client.process)
        return bool(listeners)

    def _receive(self, sender, message):
        self.fingerprint.update(f"{self.loop.now_s}{message.subject}{message.reply}".encode() + message.data)
        self._trace.message(sender.name, message)
        if self.jetstream.receive(sender, message) or self.send_down(message.subject, message):
            return
        if message.reply:
            self.send_down(message.reply, Message(message.reply, headers={"Status": "503"}))

    def _delays(self, client, message):
        """When each copy arrives. A link keeps order, except for the copies that are late."""
        lost, late, repeated = self.weather
        if self.loop.now_s < client.unheard_s and message.subject.endswith((".leases", ".dispatchers")):
            lost = 1.0
        draw = self._rng.random()
        if draw >= lost + late + repeated:
            return (client.latency_s,)
        fate = "lost" if draw < lost else "late" if draw < lost + late else "repeated"
        delay_s = client.latency_s + MOST_LATE_S * self._rng.random() ** 3
        self._counts[f"{fate} messages"] += 1
        self._trace.message(client.process.name, message, fate)
        if message.subject.endswith(".leases"):
            client.process.troubled_s = max(client.process.troubled_s, self.loop.now_s)
        if fate == "lost":
            self._counts["lost acks"] += message.subject.startswith("$JS.ACK") and not message.data
            return ()
        self.quiet_s = max(self.quiet_s, self.loop.now_s + delay_s)
        return (delay_s,) if fate == "late" else (client.latency_s, delay_s)


class Subscription:
    def __init__(self, network, client, pattern, callback):
        self.client, self.pattern = client, pattern
        self._network, self._callback = network, callback
        network.subscribe(self)

    def deliver(self, message):
        if self._callback and self.client.reachable:
            self._callback(message)

    def end(self):
        self._callback = None
        self._network.unsubscribe(self)


class Client:
    """What `Connection` uses of nats-py's client."""

    connected_server_version = SimpleNamespace(major=2, minor=9, patch=10)
    max_payload = 1024 * 1024
    last_error = None
    listeners = 0  # too few to slow any reader

    def __init__(self, network, latency_s):
        self.process = network.loop.process
        self.latency_s = latency_s
        self.reachable = True  # messages get through
        self.known = True  # the server keeps its subscriptions
        self.is_connected = True  # as the client believes
        self.is_closed = False
        self.unheard_s = 0.0  # until when leases and heartbeats are lost on its link
        self.tripwire = None  # (part of a subject, what happens once a message with it has left)
        self._network = network
        self.clustered, self.standalone = network.clustered, network.standalone
        self._unsent = []
        self._on_disconnect = None

    async def connect(self, servers, *, disconnected_cb, **_):
        self._on_disconnect = disconnected_cb

    async def listen(self, subject, handler):
        return Subscription(self._network, self, subject, handler)

    async def unlisten(self, subscription):
        subscription.end()

    async def publish(self, subject, data=b"", reply="", headers=None):
        if not self._unsent:
            self._network.loop.call_soon(self._write)
        self._unsent.append(Message(subject, data, reply, headers))

    async def flush(self, timeout=None):
        self._write()

    async def close(self):
        self.is_closed, self.is_connected, self.known = True, False, False

    def notice_cut(self):
        if not self.reachable and self.is_connected:
            self.is_connected = False
            if self._on_disconnect:
                _run_at_once(self._on_disconnect())

    def mend(self):
        self.reachable = self.known = self.is_connected = not (self.is_closed or self.process.dead)

    def _write(self):
        unsent, self._unsent = _in_fixed_order(self._unsent), []
        for position, message in enumerate(unsent):
            if not self.reachable or self.process.dead:
                return
            self._network.send_up(self, message)
            if self.tripwire and self.tripwire[0] in message.subject:
                (_, spring), self.tripwire = self.tripwire, None
                self._unsent = unsent[position + 1 :]
                self._network.loop.call_soon(self._write)
                spring()
                return


def _in_fixed_order(messages):
    """Acks that are sent together may come from a set of strings, whose order differs from process to process."""
    if len(messages) < 2:
        return messages
    runs = itertools.groupby(messages, lambda message: message.subject.startswith("$JS.ACK"))
    return [message for acks, run in runs for message in (sorted(run, key=lambda ack: ack.subject) if acks else run)]


def _run_at_once(callback):
    try:
        callback.send(None)
    except StopIteration:
        return
    raise NotImplementedError("The simulated client cannot run a callback that waits.")
