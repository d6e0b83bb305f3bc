"""The variants of the kernel, and where they can run. This needs no GPU."""

from collections.abc import Iterator

from stallscope.run.tuning import Config, Shape
from stallscope.tuning.configs import for_part

PART = "decode"
KNOBS = {"warps": (12, 15), "stages": (3, 4, 6)}
# The routing has a bit for each.
MOST_TOKENS = 32

_CHUNK, _MOST_PER_TOKEN, _MOST_EXPERTS = 64, 8, 512
_ROUTING_BYTES = 2**14


def own_knobs(config: Config | None) -> Config:
    """Empty unless `config` asks for this kernel."""
    prefix = f"{PART}."
    return {k.removeprefix(prefix): v for k, v in (config or {}).items() if k.startswith(prefix)}


def ring_bytes(shape: Shape, stages: int) -> int:
    """A stage has a tile's values, scales and biases, and two barriers."""
    stage = 9 * max(shape.hidden, shape.inner) + 48
    return stages * (stage + -stage % 128)


def variants(shape: Shape, shared_bytes: int) -> Iterator[Config]:
    whole = shape.hidden % _CHUNK == shape.inner % _CHUNK == 0
    if whole and shape.per_token <= _MOST_PER_TOKEN and shape.experts <= _MOST_EXPERTS:
        for stages in KNOBS["stages"]:
            if ring_bytes(shape, stages) + _ROUTING_BYTES <= shared_bytes:
                for warps in KNOBS["warps"]:
                    yield for_part(PART, {"warps": warps, "stages": stages})
