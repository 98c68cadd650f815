"""LIMITS: small values that many processes change, each by compare-and-set."""

import asyncio
import random
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from jetfarm.broker import jetstream
from jetfarm.broker.connection import Connection
from jetfarm.errors import JetfarmError
from jetfarm.tasks import Tasks

T = TypeVar("T")
R = TypeVar("R")

BACK_OFF_S = 0.001  # for each race lost in a row, so that a nearer rival cannot win them all
MOST_BACK_OFF_S = 0.02

_encode = msgspec.msgpack.Encoder().encode


class Shared(Generic[T]):
    """Changes that come while a write is under way all go in the next one."""

    def __init__(self, connection: Connection, subject: str, kind: type[T], tasks: Tasks) -> None:
        self.writes = 0
        self._connection = connection
        self._subject = subject
        self._tasks = tasks
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._data = self._blank = _encode(kind())
        self._seq = 0
        self._queue: list[tuple[Callable[[T], Any], asyncio.Future[Any]]] = []
        self._working = False

    def change(self, edit: Callable[[T], R]) -> "asyncio.Future[R]":
        """What `edit` returned for the value that was then stored. It is called again after each lost race.

        An edit that changes nothing costs a read and no write.
        """
        answer: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._queue.append((edit, answer))
        if not self._working:
            self._working = True
            self._tasks.spawn(self._work())
        return answer

    async def _work(self) -> None:
        try:
            while self._queue:
                await self._commit()
        except JetfarmError as error:
            for _, answer in self._queue:
                if not answer.done():
                    answer.set_exception(error)
        finally:
            for _, answer in self._queue:
                answer.cancel()
            self._queue, self._working = [], False

    async def _commit(self) -> None:
        """Answer at least the edits that are queued now."""
        read_for = losses = 0  # how many of the queue were there when the value was last read
        while True:
            edits, value = self._queue[:], self._decode(self._data)
            answers = [None if answer.done() else edit(value) for edit, answer in edits]
            if (data := _encode(value)) == self._data:
                if read_for:
                    return self._answer(answers[:read_for])
            else:
                self.writes += 1
                seq = await jetstream.append_after(self._connection, self._subject, data, self._seq)
                if seq is not None:
                    self._data, self._seq = data, seq
                    return self._answer(answers)
                if (losses := losses + 1) > 2:
                    await asyncio.sleep(random.random() * min(losses * BACK_OFF_S, MOST_BACK_OFF_S))
            read_for = len(self._queue)
            stored = await jetstream.last_message(self._connection, self._connection.names.limits_stream, self._subject)
            self._data, self._seq = (stored.data, stored.seq) if stored else (self._blank, 0)
            if self._data == data:  # nothing was to change, or only the acknowledgement of our write was lost
                return self._answer(answers)

    def _answer(self, answers: list[Any]) -> None:
        for (_, future), answer in zip(self._queue, answers, strict=False):
            if not future.done():
                future.set_result(answer)
        del self._queue[: len(answers)]
