"""Finding the stretches of a net that repeat, such as the steps of an RNN."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import takewhile

from paramreg.graph import Versions

Scope = tuple[str, ...]
#: For each input of an operator, how many operators earlier it is made; 0 if by none.
Gaps = tuple[int, ...]

#: Fewer turns than this read better unfolded.
_FEWEST_TURNS = 4
#: How many later operators of the same look are tried as the start of the second turn.
_PERIODS_TRIED = 24


def common_scope(scopes: Sequence[Scope]) -> Scope:
    """The innermost scope that holds all of them."""
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes)))


def constant_makers(versions: Versions, outputs: Sequence[str]) -> set[int]:
    """The fills of constants, and what only gives them a shape.

    Without them the first step of an RNN, which makes its zero state, looks like the others.
    """
    found: set[int] = set()
    shaping: set[int] = set()
    needed = {versions.final[name] for name in outputs if name in versions.final}
    results = set(needed)
    for index in reversed(range(len(versions.ops))):
        writes = versions.writes[index]
        kind = versions.ops[index].type
        is_fill = kind.startswith(("ConstantFill", "GivenTensor")) and results.isdisjoint(writes)
        if is_fill or (needed.isdisjoint(writes) and not shaping.isdisjoint(writes)):
            found.add(index)
        (shaping if index in found else needed).update(versions.reads[index])
    return found


def fold(looks: Sequence[Hashable], scopes: Sequence[Scope], gaps: Sequence[Gaps]) -> list[int]:
    """For each operator, the one that stands for it: its twin in the first turn, or itself.

    Operators are twins if their `looks` are equal, they lie whole periods apart, and they are
    wired alike within their turns.
    """
    places = defaultdict(list)
    for index, look in enumerate(looks):
        places[look].append(index)
    twins = list(range(len(looks)))
    start = 0
    while start < len(looks):
        alike = places[looks[start]]
        first = bisect_right(alike, start)
        period, end = 1, start
        for candidate in (other - start for other in alike[first : first + _PERIODS_TRIED]):
            reach = _reach(looks, gaps, start, candidate)
            if reach > end and reach - start >= _FEWEST_TURNS * candidate:
                period, end = candidate, reach
        if end == start:
            start += 1
            continue
        # A turn begins where the net leaves the most scopes.
        start = min(
            range(start, start + period),
            key=lambda i: len(common_scope([scopes[i + period - 1], scopes[i + period]])),
        )
        end -= (end - start) % period
        turn = slice(start, start + period)
        inner = fold(looks[turn], scopes[turn], gaps[turn])
        for index in range(start, end):
            twins[index] = start + inner[(index - start) % period]
        start = end
    return twins


def _reach(looks: Sequence[Hashable], gaps: Sequence[Gaps], start: int, period: int) -> int:
    """The end of the stretch from `start` that has this period."""
    end = start + period
    while end < len(looks) and looks[end] == looks[end - period]:
        place = (end - start) % period
        if any(
            a != b and (0 < a <= place or 0 < b <= place)
            for a, b in zip(gaps[end], gaps[end - period])
        ):
            break
        end += 1
    return end
