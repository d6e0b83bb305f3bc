"""Finds the best tile of each projection at each size, by hill climbing from the default.

All sizes go together, so that every round has enough kernels to compile side by side, and a
tile that wins at one size is tried at the next.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stallscope.run.tuning import Config
from stallscope.tuning.configs import for_part, key_of, tile_for
from stallscope.tuning.dense import Matrix
from stallscope.tuning.families.family import Family
from stallscope.tuning.measuring import Job, Measurer
from stallscope.tuning.ranges import DEFAULT, TOLERANCE
from stallscope.tuning.space import Space
from stallscope.tuning.worker.protocol import Opened

_JOBS_FOR_A_COMPILER = 12
_RANDOM_STARTS, _FEWEST_STARTS = 32, 2
# How well the blocks fill the SMs goes up and down with a knob, so one step is not enough.
_REACH = 3
# The best of each layout is searched from while it is this near, and so are a few close behind.
_NEAR = 1.15
_NEXT_BEST, _CLOSE = 2, 1.02


@dataclass(frozen=True)
class Scope:
    family: Family
    opened: Opened
    tokens: Sequence[int]
    keep_layout: bool
    dense: Sequence[Matrix] = ()


class Search:
    def __init__(self, scope: Scope, measurer: Measurer, announce: Callable[[str], None]) -> None:
        self.scope, self.measurer, self.announce = scope, measurer, announce
        self._journal = measurer.journal
        shape, device = scope.opened.target.shape, scope.opened.device
        self._layout = scope.family.layout_knob(device)
        self._spaces = {
            (tokens, part): Space(scope.family, part, tokens, shape, device)
            for tokens in scope.tokens
            for part in scope.family.parts
        }
        # For each projection, the layouts that are allowed. All are, until it is listed.
        self._layouts: dict[str, set[object]] = {}
        self._rounds = 0

    def run(self, deadline: float) -> bool:
        """Whether it came to its end before the deadline."""
        self.measurer.describe(self.scope.tokens)
        untimed = [cell for cell in self._spaces if DEFAULT not in self._journal.screened(*cell)]
        self._screen([(tokens, part, {}) for tokens, part in untimed], float("inf"))
        if self.scope.keep_layout:
            self._layouts = {part: {self._own_layout(part)} for part in self.scope.family.parts}
        ended = self._climb(deadline)
        self._layouts = {part: self._layouts_for(part) for part in self.scope.family.parts}
        return self._climb(deadline) and ended

    def best(self, tokens: int, part: str) -> list[Config]:
        """In order, among the layouts that were chosen. The default is empty."""
        return [config for _, config in self._ranked(tokens, part)]

    def _climb(self, deadline: float) -> bool:
        while jobs := self._next_round():
            if not self._screen(jobs, deadline):
                return False
        return True

    def _screen(self, jobs: list[Job], deadline: float) -> bool:
        most = _JOBS_FOR_A_COMPILER * self.scope.opened.compilers * self.measurer.devices
        self._rounds += bool(jobs)
        for start in range(0, len(jobs), most):
            if time.monotonic() > deadline:
                return False
            self.announce(f"Round {self._rounds}: {start} of {len(jobs)} done")
            if not self.measurer.screen(jobs[start : start + most], deadline):
                return False
        return True

    def _next_round(self) -> list[Job]:
        """The sizes take turns, so that a round that is cut short has served them all."""
        each = []
        for tokens, part in self._spaces:
            tiles = (tile for tile in self._proposals(tokens, part) if self._allows(part, tile))
            configs = {key_of(c): c for c in (for_part(part, tile) for tile in tiles)}
            done = self._journal.screened(tokens, part)
            each.append([(tokens, part, c) for key, c in configs.items() if key not in done])
        return list(filter(None, itertools.chain(*itertools.zip_longest(*each))))

    def _proposals(self, tokens: int, part: str) -> Iterator[Config]:
        space, sizes = self._spaces[tokens, part], self.scope.tokens
        place = sizes.index(tokens)
        for other in sizes[max(place - 1, 0) : place + 2]:
            for config in filter(None, self.best(other, part)[:1]):
                yield from space.nearest(tile_for(part, config))
        ranked = self._ranked(tokens, part)
        fastest: dict[object, Config] = {}
        for us, config in ranked:
            layout = self._layout_of(tokens, part, config)
            # Another layout costs memory, so it must beat the best that the engine's own can do.
            if us <= _NEAR * ranked[0][0] or layout == self._own_layout(part):
                fastest.setdefault(layout, config)
        for config in fastest.values():
            yield from space.around(self._tile(tokens, part, config), _REACH)
        for us, config in ranked[1 : _NEXT_BEST + 1]:
            if us <= _CLOSE * ranked[0][0]:
                yield from space.around(self._tile(tokens, part, config), 1)
        yield from space.sample(max(_RANDOM_STARTS // len(self._spaces), _FEWEST_STARTS), tokens)

    def _layouts_for(self, part: str) -> set[object]:
        """The engine's own, and the one other that gains the layer most, if that is enough."""
        own, gains = self._own_layout(part), dict[object, list[float]]()
        for tokens in self.scope.tokens:
            best_us = {
                self._layout_of(tokens, part, config): us
                for us, config in reversed(self._ranked(tokens, part))
            }
            layer_us = sum(
                us for p in self.scope.family.parts for us, _ in self._ranked(tokens, p)[:1]
            )
            for layout, us in best_us.items():
                gains.setdefault(layout, []).append(max(best_us.get(own, us) - us, 0) / layer_us)
        other = max(gains, key=lambda layout: sum(gains[layout]), default=own)
        return {own, other} if max(gains.get(other, [0])) > TOLERANCE else {own}

    def _ranked(self, tokens: int, part: str) -> list[tuple[float, Config]]:
        return [
            (us, config)
            for us, config in self._journal.ranked(tokens, part)
            if self._allows(part, self._tile(tokens, part, config))
        ]

    def _allows(self, part: str, tile: Config) -> bool:
        return part not in self._layouts or tile.get(self._layout or "") in self._layouts[part]

    def _tile(self, tokens: int, part: str, config: Config) -> Config:
        return tile_for(part, config) or self._journal.sizes[tokens].defaults[part]

    def _layout_of(self, tokens: int, part: str, config: Config) -> object:
        return self._tile(tokens, part, config).get(self._layout or "")

    def _own_layout(self, part: str) -> object:
        return self._layout_of(self.scope.tokens[0], part, {})
