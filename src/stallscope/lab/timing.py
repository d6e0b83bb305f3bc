"""When a fault is on: all the time, now and then, or once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from threading import Event

from stallscope.lab.cgroups import Switch
from stallscope.load.background import Background


@dataclass(frozen=True)
class Timing:
    """Off for `off_s`, then on for `on_s`. With neither, on throughout."""

    off_s: float = 0.0
    on_s: float = 0.0
    repeats: bool = False

    def __str__(self) -> str:
        if self.repeats:
            return f"for {self.on_s:.2f} s in every {self.on_s + self.off_s:.2f}"
        return f"once for {self.on_s:.1f} s" if self.on_s else "throughout"


def draw_timing(rng: Random, span_s: float, *, constant: bool = True) -> Timing:
    """`span_s` is about how long the load takes without a fault."""
    kind = rng.choice(["periodic", "once", *["constant"] * 2 * constant])
    if kind == "periodic":
        period_s, duty = rng.uniform(0.6, 1.8), rng.uniform(0.3, 0.5) + 0.2 * constant
        return Timing(period_s * (1 - duty), period_s * duty, repeats=True)
    if kind == "once":
        length = rng.uniform(0.35, 0.7) + 0.4 * constant
        return Timing(span_s * rng.uniform(0.2, 0.4), span_s * length)
    return Timing()


@contextmanager
def switched(switch: Switch, timing: Timing, began: Event | None = None) -> Iterator[None]:
    """The time counts from when `began` is set."""

    async def follow() -> None:
        while began and not began.is_set():
            await asyncio.sleep(0.01)
        while True:
            await asyncio.sleep(timing.off_s)
            switch(True)
            await asyncio.sleep(timing.on_s)
            switch(False)
            if not timing.repeats:
                return

    try:
        switch(not timing.on_s)
        if timing.on_s:
            with Background(follow):
                yield
        else:
            yield
    finally:
        switch(False)
