"""Which pages of the KV cache hold what, and for whom. Policy only: no tensors, I/O or clock.

Published pages form a tree for each tenant, in which a path spells a run of tokens:

    tenant ── [16 tokens] ─┬─ [16 tokens] ── [5 tokens]
                           └─ [9 tokens]

A sequence shares the whole pages that match its tokens, and copies the matching start of one more, so sharing is
exact to the token. Whoever holds a page holds its ancestors too, so the page idle for longest is always a leaf.

A step publishes its pages before it computes them. If it is suspended they are `hidden`, since some layers are missing.
"""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import TypeAlias

PAGE_TOKENS = 16

Tokens: TypeAlias = "array[int]"
Parent = int | str  # a page, or the tenant at the root


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True)
class PageTable:
    """One sequence's pages, in order."""

    tenant: str
    pages: list[int] = field(default_factory=list)
    published: int = 0  # how many of them are both full and in the tree


@dataclass(frozen=True, slots=True)
class Copy:
    """The first tokens of one page, wanted in another. The source stays held until `drop`."""

    source: int
    target: int
    tokens: int


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # pages from here on have never been used, and cost no memory yet
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unheld, oldest first
        self._places: dict[int, tuple[Parent, bytes]] = {}
        self._children: dict[Parent, list[tuple[bytes, int]]] = {}  # sorted, so the closest match is a neighbour
        self.hidden: Container[int] = ()  # neither shared nor built upon

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def cached(self, tenant: str, tokens: Tokens, limit: int) -> int:
        """How many tokens `open` would share."""
        shared, _, extra = self._match(tenant, tokens, limit)
        return len(shared) * PAGE_TOKENS + extra

    def open(self, table: PageTable, tokens: Tokens, limit: int, spare: int = 0) -> tuple[int, Copy | None] | None:
        """Give an empty table pages for all the tokens, sharing up to `limit` of them.

        Returns how many tokens are shared and the copy that this takes, or None if `spare` pages would not be left.
        """
        shared, source, extra = self._match(table.tenant, tokens, limit)
        kept = [*shared, source] if extra else shared
        wanted = pages_for(len(tokens)) - len(shared) + sum(page not in self._holders for page in kept)
        if wanted + spare > self.available:
            return None
        for page in kept:
            self._hold(page)
        table.pages, table.published = list(shared), len(shared)
        self.grow(table, len(tokens))
        copy = Copy(source, table.pages[len(shared)], extra) if extra else None
        return len(shared) * PAGE_TOKENS + extra, copy

    def follow(self, table: PageTable, tokens: Tokens) -> None:
        """Add the whole cached pages that continue a table, which must have no others."""
        for start in range(len(table.pages) * PAGE_TOKENS, len(tokens), PAGE_TOKENS):
            key = tokens[start : start + PAGE_TOKENS].tobytes()
            page, common = self._closest(table.pages[-1] if start else table.tenant, key, tokens.itemsize)
            if common < PAGE_TOKENS or page in self.hidden:
                return
            self._hold(page)
            table.pages.append(page)
            table.published += 1

    def grow(self, table: PageTable, tokens: int) -> bool:
        """Make room for that many tokens in all, or change nothing and return False."""
        wanted = pages_for(tokens) - len(table.pages)
        if wanted > self.available:
            return False
        for _ in range(wanted):
            table.pages.append(self._take())
        return True

    def publish(self, table: PageTable, tokens: Tokens, count: int) -> None:
        """Offer the first `count` tokens for sharing. They must be in the cache before any sharer reads them."""
        self._publish(table, tokens, count, merge=False)

    def close(self, table: PageTable, tokens: Tokens, count: int) -> None:
        """Let go of the pages. The first `count` tokens stay cached until their pages are needed."""
        self._publish(table, tokens, count, merge=True)
        for page in reversed(table.pages):
            self.drop(page)
        table.pages, table.published = [], 0

    def withdraw(self, table: PageTable, tokens: Tokens, written: list[int]) -> None:
        """Close a table while a step still writes to some of its pages. They leave the tree, and await a `drop`."""
        for page in written:
            self._unlist(page)
            self._hold(page)
        # A table that was closed while the step was planned may have left its pages behind these. They would come to
        # follow whatever the page holds next, for any tenant.
        parents = list(written)
        while parents:
            for _, page in list(self._children.get(parents.pop(), ())):
                self._hold(page)
                self._unlist(page)
                self.drop(page)
                parents.append(page)
        self.close(table, tokens, table.pages.index(written[0]) * PAGE_TOKENS)

    def drop(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if page in self._places:
                self._idle[page] = None
            else:
                self._free.append(page)

    def _match(self, tenant: str, tokens: Tokens, limit: int) -> tuple[list[int], int, int]:
        """The whole pages that match, then a page that matches in part, and by how many tokens."""
        shared: list[int] = []
        for start in range(0, limit, PAGE_TOKENS):
            key = tokens[start : min(start + PAGE_TOKENS, limit)].tobytes()
            page, common = self._closest(shared[-1] if shared else tenant, key, tokens.itemsize)
            if page in self.hidden:
                break
            if common < PAGE_TOKENS:
                return shared, page, common
            shared.append(page)
        return shared, 0, 0

    def _closest(self, parent: Parent, key: bytes, token_bytes: int) -> tuple[int, int]:
        children = self._children.get(parent, [])
        at = bisect_left(children, (key, -1))
        if at < len(children) and children[at][0].startswith(key):
            return children[at][1], len(key) // token_bytes
        near = [(_common_bytes(key, other), page) for other, page in children[max(0, at - 1) : at + 1]]
        common, page = max(near, default=(0, 0))
        return page, common // token_bytes

    def _publish(self, table: PageTable, tokens: Tokens, count: int, merge: bool) -> None:
        for index in range(table.published, pages_for(count)):
            own = tokens[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, count)]
            page, key = table.pages[index], own.tobytes()
            parent = table.pages[index - 1] if index else table.tenant
            twin, common = self._closest(parent, key, tokens.itemsize)
            if common < len(own):
                self._unlist(page)
                self._places[page] = (parent, key)
                insort(self._children.setdefault(parent, []), (key, page))
            elif twin != page:
                if not merge or twin in self.hidden:  # the sequence, or the twin's, still writes to its page
                    return
                self._hold(twin)
                self.drop(page)
                table.pages[index] = twin
            table.published += len(own) == PAGE_TOKENS

    def _hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            self._unlist(page)
        self._holders[page] = 1
        return page

    def _unlist(self, page: int) -> None:
        if place := self._places.pop(page, None):
            parent, key = place
            siblings = self._children[parent]
            del siblings[bisect_left(siblings, (key, page))]
            if not siblings:
                del self._children[parent]


def _common_bytes(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return size - (difference.bit_length() + 7) // 8
