"""The book-keeping for one kind of page."""

from collections import OrderedDict


class Pages:
    """A page is free, in use, or idle: unused, but still to be found by the digest of the tokens up to its end.

    The page that has been idle longest is evicted first, but a favoured one only when no other is left.
    """

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size  # the size is in tokens
        self._free = list(reversed(range(count)))
        self._users: dict[int, int] = {}
        self._favoured: set[int] = set()
        self._idle: tuple[OrderedDict[int, None], ...] = OrderedDict(), OrderedDict()  # by whether favoured
        self._digests: dict[int, bytes] = {}
        self.by_digest: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = (self._idle[False] or self._idle[True]).popitem(last=False)
            del self.by_digest[self._digests.pop(page)]
            self._favoured.discard(page)
        self._users[page] = 1
        return page

    def share(self, digest: bytes) -> int:
        page = self.by_digest[digest]
        self._idle[page in self._favoured].pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._digests:
                self._idle[page in self._favoured][page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self.by_digest:
            self.by_digest[digest], self._digests[page] = page, digest

    def favour(self, digest: bytes) -> None:
        if digest in self.by_digest:
            page = self.share(digest)
            self._favoured.add(page)
            self.release(page)
