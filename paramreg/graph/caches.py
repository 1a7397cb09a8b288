"""A cache of bounded size."""

import random
import threading
from typing import TypeVar

_V = TypeVar("_V")
_chance = random.Random(0)


class BoundedCache(dict[object, _V]):
    """A dict that `keep` holds to `capacity` by dropping entries at random.

    Training cycles through its batch shapes. A cache that drops its oldest entry then never hits
    once the cycle is one too long; this one loses hits gradually.
    """

    def __init__(self, capacity: int) -> None:
        self._room = self._capacity = capacity
        self._costs: list[tuple[object, int]] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return BoundedCache, (self._capacity,)

    def keep(self, key: object, value: _V, cost: int = 1) -> _V:
        """Store `value`, which takes `cost` of the capacity, and return it."""
        if self._lock.acquire(blocking=False):  # A fork may have left it locked for good.
            try:
                while self._costs and self._room < cost:
                    place = _chance.randrange(len(self._costs))
                    old, freed = self._costs[place]
                    self._costs[place] = self._costs[-1]
                    self._costs.pop()
                    self.pop(old, None)
                    self._room += freed
                self._costs.append((key, cost))
                self._room -= cost
                self[key] = value
            finally:
                self._lock.release()
        return value
