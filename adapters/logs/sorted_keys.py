"""Keys in order. They lie in pages, since an insertion into one long list would move half of it."""

from bisect import bisect_left, bisect_right, insort

_LARGEST_PAGE = 1024


class SortedKeys:
    def __init__(self) -> None:
        self._pages: list[list[bytes]] = [[]]
        self._bounds: list[bytes] = []  # between the pages: above one's keys, and not above the next one's

    def add(self, key: bytes) -> None:
        """The key must be new."""
        page = self._pages[number := bisect_right(self._bounds, key)]
        insort(page, key)
        if len(page) > _LARGEST_PAGE:
            middle = len(page) // 2
            self._pages[number : number + 1] = page[:middle], page[middle:]
            self._bounds.insert(number, page[middle])

    def remove(self, key: bytes) -> None:
        """The key must be there."""
        page = self._pages[number := bisect_right(self._bounds, key)]
        del page[bisect_left(page, key)]
        if number and not page:
            del self._pages[number], self._bounds[number - 1]

    def first(self, limit: int, low: bytes, high: bytes) -> list[bytes]:
        """Of the keys with `low <= key < high`."""
        page = self._pages[number := bisect_right(self._bounds, low)]
        start = bisect_left(page, low)
        found: list[bytes] = []
        while True:
            end, stop = bisect_left(page, high, start), start + limit
            found += page[start : end if end < stop else stop]
            if end < len(page) or stop <= end or number == len(self._bounds):
                return found
            number += 1
            page, start, limit = self._pages[number], 0, stop - end

    def count(self, low: bytes, high: bytes) -> int:
        return max(self._below(high) - self._below(low), 0)

    def _below(self, key: bytes) -> int:
        number = bisect_right(self._bounds, key)
        return sum(map(len, self._pages[:number])) + bisect_left(self._pages[number], key)
