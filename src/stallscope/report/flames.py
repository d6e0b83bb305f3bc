"""Lays out a differential flame graph, with the callers on top."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stallscope.comparison.stacks import Stacks

# Of the graph's width: what is narrower is not drawn.
_LEAST_SHARE, _MAX_ROWS = 0.004, 80
# Of the largest change: where each shade begins.
_SHADES = (0.04, 0.2, 0.5)
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Frame:
    """`start` and `width` are shares of the graph. `shade` runs from -3, faster, to 3, slower."""

    name: str
    row: int
    start: float
    width: float
    a_ms: float
    b_ms: float
    shade: int


@dataclass
class _Node:
    ms: list[float] = field(default_factory=lambda: [0.0, 0.0])
    called: dict[str, "_Node"] = field(default_factory=dict)


class Flames:
    """`kept` are as wide as in B. `gone` has, on the same scale, what only A shows."""

    def __init__(self, a: Sequence[Stacks], b: Sequence[Stacks]) -> None:
        root = _Node()
        for side, runs in enumerate((a, b)):
            for stack, ms in (item for stacks in runs for item in stacks.items()):
                node = root
                root.ms[side] += ms / len(runs)
                for name in stack:
                    node = node.called.setdefault(name, _Node())
                    node.ms[side] += ms / len(runs)
        self._most_ms = max([1e-9, *map(_largest_change_ms, root.called.values())])
        self._least_ms = _LEAST_SHARE * max(root.ms)
        self._whole_ms = max(root.ms[1], sum(map(self._gone_ms, root.called.values())))
        self.kept = list(self._below(root, 0, 0.0, gone=False))
        self.gone = list(self._below(root, 0, 0.0, gone=True))

    def _below(self, caller: _Node, row: int, at_ms: float, *, gone: bool) -> Iterator[Frame]:
        for name, node in sorted(caller.called.items()) if row < _MAX_ROWS else ():
            if (ms := self._gone_ms(node) if gone else node.ms[1]) < self._least_ms:
                continue
            if row and _only_passes_on(name, node):
                yield from self._below(node, row, at_ms, gone=gone)
            else:
                a_ms, b_ms = node.ms
                shade = bisect(_SHADES, abs(b_ms - a_ms) / self._most_ms)
                # Above what is gone, callers are only there to say where it was.
                shade *= 0 if gone and b_ms >= self._least_ms else 1 if b_ms > a_ms else -1
                yield Frame(
                    name, row, at_ms / self._whole_ms, ms / self._whole_ms, a_ms, b_ms, shade
                )
                yield from self._below(node, row + 1, at_ms, gone=gone)
            at_ms += ms

    def _gone_ms(self, node: _Node) -> float:
        a_ms, b_ms = node.ms
        if a_ms < self._least_ms or b_ms < self._least_ms:
            return a_ms if a_ms >= self._least_ms + 2 * b_ms else 0.0
        return sum(map(self._gone_ms, node.called.values()))


def _largest_change_ms(node: _Node) -> float:
    return max([abs(node.ms[1] - node.ms[0]), *map(_largest_change_ms, node.called.values())])


def _only_passes_on(name: str, node: _Node) -> bool:
    """To one function of its own package, on both sides."""
    return any(
        _package(name) == _package(inner)
        and all(ms >= _NEARLY_ALL * whole for ms, whole in zip(own.ms, node.ms, strict=True))
        for inner, own in node.called.items()
    )


def _package(name: str) -> str:
    return name.rpartition("(")[2].rstrip(")").partition(".")[0]
