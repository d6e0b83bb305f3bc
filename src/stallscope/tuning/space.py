"""The tiles that may run for one projection at one size, and which of them are alike."""

import itertools

import numpy as np

from stallscope.run.tuning import Config, Device, Shape
from stallscope.tuning.families.family import Family


class Space:
    def __init__(
        self, family: Family, part: str, tokens: int, shape: Shape, device: Device
    ) -> None:
        self._knobs = family.knobs(device)
        every = (
            dict(zip(self._knobs, values, strict=True))
            for values in itertools.product(*self._knobs.values())
        )
        self.tiles = [tile for tile in every if family.fits(tile, part, tokens, shape, device)]
        places = [
            [self._knobs[knob].index(value) for knob, value in tile.items()] for tile in self.tiles
        ]
        self._places = np.array(places, int).reshape(len(places), len(self._knobs))

    def nearest(self, tile: Config) -> list[Config]:
        """None in an empty space."""
        steps = np.abs(self._places - self._place(tile)).sum(axis=1)
        return [self.tiles[index] for index in np.argsort(steps, kind="stable")[:1]]

    def around(self, tile: Config, reach: int) -> list[Config]:
        """Each knob up to `reach` steps up and down, with whatever must change along with it."""
        offsets = self._places - self._place(tile)
        steps, found = np.abs(offsets).sum(axis=1), []
        for knob, step in itertools.product(range(len(self._knobs)), range(-reach, reach + 1)):
            if step and len(moved := np.flatnonzero(offsets[:, knob] == step)):
                found.append(self.tiles[moved[np.argmin(steps[moved])]])
        return found

    def sample(self, count: int, seed: int) -> list[Config]:
        order = np.random.default_rng(seed).permutation(len(self.tiles))
        return [self.tiles[index] for index in order[:count]]

    def _place(self, tile: Config) -> list[int]:
        return [
            min(range(len(values)), key=lambda index: abs(values[index] - tile.get(knob, 0)))
            for knob, values in self._knobs.items()
        ]
