"""Maps a seed to a case. Consecutive seeds rotate through every kind."""

from dataclasses import dataclass
from random import Random

from stallscope.lab.cases import device, engine, healthy, host, outside
from stallscope.lab.cases.loads import describe, draw_load
from stallscope.lab.cases.setup import EngineName, Kind, Variants

PAIR = "pair"
KINDS = (*host.KINDS, *outside.KINDS, *engine.KINDS, *device.KINDS, *healthy.KINDS)

_BY_NAME = {kind.name: kind for kind in KINDS}
_PAIRS_IN_ROTATION = 4
# The first of a pair may change the load, by which the second is timed.
_FIRSTS = (
    *("slots", "long-prompts", "stamp-first", "compressing", "collecting", "connections"),
    *("stopped", "threads", "evictions", "heavy-neighbour", "shared-gpu"),
)
_SECONDS = ("neighbours", "quota", "frozen")


@dataclass(frozen=True)
class Case:
    engine: EngineName
    seed: int
    name: str
    kinds: tuple[Kind, ...]
    variants: Variants

    @property
    def causes(self) -> tuple[str, ...]:
        return tuple(kind.cause for kind in self.kinds if kind.cause)


def kind_rotation(engine_name: EngineName) -> list[Kind | None]:
    """None stands for a pair."""
    return [*(kind for kind in KINDS if engine_name in kind.engines), *[None] * _PAIRS_IN_ROTATION]


def draw_case(engine_name: EngineName, seed: int) -> Case:
    rng, rotation = Random(f"{engine_name}/{seed}"), kind_rotation(engine_name)
    single = rotation[seed % len(rotation)]
    kinds = (single,) if single else _draw_pair(rng, engine_name)
    faulty = fixed = draw_load(rng, engine_name)
    ways = []
    for kind in kinds:
        # The same random numbers on both sides, so that they differ by the faults alone.
        own_seed = rng.random()
        variants = kind.recipe(Random(own_seed), faulty)
        faulty, fixed = variants.faulty, kind.recipe(Random(own_seed), fixed).fixed
        ways.append(variants.how)
    how = "; ".join([*ways, describe(faulty)])
    return Case(
        engine_name, seed, single.name if single else PAIR, kinds, Variants(how, faulty, fixed)
    )


def _draw_pair(rng: Random, engine_name: EngineName) -> tuple[Kind, Kind]:
    firsts, seconds = ([_BY_NAME[name] for name in names] for names in (_FIRSTS, _SECONDS))
    first = rng.choice([kind for kind in firsts if engine_name in kind.engines])
    return first, rng.choice([kind for kind in seconds if kind.cause != first.cause])
