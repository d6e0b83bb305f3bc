"""Which weights a server runs, and the settings that change the bytes of its steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Invocation:
    """How the server's process was started. It may hold secrets, and is never stored."""

    arguments: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class ServedModel:
    """`model` is a path on the server or a hub name. A None field follows the checkpoint."""

    model: str
    float_bytes: int | None = None
    kv_element_bytes: float | None = None
    # Whether the engine quantises plain weights on loading, and whether to FP8.
    quantised: bool = False
    to_fp8: bool = False
    tensor_parallel: int = 1
