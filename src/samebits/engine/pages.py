"""The book-keeping for one kind of page."""

from collections import Counter, OrderedDict


class Pages:
    """A page is free, in use, or idle: unused, but still to be found by the digest of the tokens up to its end."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size  # the size is in tokens
        self._free = list(reversed(range(count)))
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._digests: dict[int, bytes] = {}
        self.by_digest: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self.by_digest[self._digests.pop(page)]
        self._users[page] = 1
        return page

    def share(self, digest: bytes) -> int:
        page = self.by_digest[digest]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._digests:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self.by_digest:
            self.by_digest[digest], self._digests[page] = page, digest
