"""Counts of requests, under labels that no client can add to."""

import time
from collections import Counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jetfarm.metrics.samples import Histogram

HUNG_UP = 499  # in place of a status, for a client that left before it got one


class Traffic:
    def __init__(self) -> None:
        self.open = 0
        self.ended: Counter[tuple[str, int]] = Counter()  # by the route's pattern and the status
        self.seconds = Histogram("gateway_request_seconds", "route")

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            status, began_s = HUNG_UP, time.monotonic()

            async def noting(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            self.open += 1
            try:
                await app(scope, receive, noting)
            except Exception:
                status = 500
                raise
            finally:
                self.open -= 1
                route = getattr(scope.get("route"), "path", "other")
                self.ended[route, status] += 1
                self.seconds.observe((route,), time.monotonic() - began_s)

        return counted
