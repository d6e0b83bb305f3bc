"""Searches with a test that is costly, and that says None where the server does not start."""

from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
IsSlow = Callable[[Sequence[_Item]], bool | None]


def smallest_slow_set(items: Sequence[_Item], is_slow: IsSlow[_Item], suspects: int) -> list[_Item]:
    """All of `items` are slow together, and none is not. The first `suspects` are tried first.

    The last item of the shortest slow prefix is needed. It is kept, and the search goes on among
    those before it, until what is kept is slow by itself.
    """
    kept: list[_Item] = []
    refused = False

    def test(count: int) -> bool:
        nonlocal refused
        answer = is_slow([*items[:count], *kept])
        refused |= answer is None
        return bool(answer)

    slow = len(items)
    while slow:
        fast = 0
        while slow - fast > 1:
            count = suspects if fast < suspects < slow else (fast + slow) // 2
            fast, slow = (fast, count) if test(count) else (count, slow)
        slow -= 1
        kept.insert(0, items[slow])
        if slow and test(0):
            break
    # An item may have been kept only because another, now left out, does not start without it.
    for item in list(kept) if refused else ():
        if (fewer := [one for one in kept if one is not item]) and is_slow(fewer):
            kept = fewer
    return kept


def first_slow(count: int, is_slow: Callable[[int], bool | None]) -> tuple[int, int]:
    """Of so many in order, the last that is fast and the first that is slow, as both ends are.

    Those between the two do not start.
    """
    fast, slow, skipped = 0, count - 1, set[int]()
    while left := [n for n in range(fast + 1, slow) if n not in skipped]:
        middle = left[(len(left) - 1) // 2]
        if (answer := is_slow(middle)) is None:
            skipped.add(middle)
        else:
            fast, slow = (fast, middle) if answer else (middle, slow)
    return fast, slow
