"""Ordering nodes."""

import heapq
from collections.abc import Collection, Iterator, Sequence


def topological(before: Sequence[Collection[int]], eager: Collection[int] = ()) -> Iterator[int]:
    """Places, each after those `before` it. Of the ready ones, an eager one, else the earliest."""
    after: list[list[int]] = [[] for _ in before]
    for place, needs in enumerate(before):
        for other in needs:
            after[other].append(place)
    waiting = list(map(len, before))
    ready = sorted((place not in eager, place) for place, count in enumerate(waiting) if not count)
    while ready:
        _, place = heapq.heappop(ready)
        yield place
        for other in after[place]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, (other not in eager, other))
