"""What a family of kernels tells the search, the worker and the server."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from stallscope.run.tuning import Config, Device, Range, Shape, Table
from stallscope.tuning.reloads import Reloads

# PyTorch's, which only the engine's process has.
Tensor = Any
Knobs = dict[str, tuple[int, ...]]

PLAIN, MXFP4, FP8_BLOCKS = "16-bit", "mxfp4", "fp8-blocks"
WEIGHT_BYTES = {PLAIN: 2.0, MXFP4: 17 / 32, FP8_BLOCKS: 1.0}


class Layer(Protocol):
    """Random weights in the engine's layout, and the engine's own code to run them."""

    def run(self, x: Tensor, logits: Tensor, config: Config) -> Tensor: ...

    def prepared(
        self, part: str, x: Tensor, logits: Tensor
    ) -> tuple[Callable[[Config], object], Config]:
        """What runs that projection alone, and the tile that the engine would give it."""

    def expert(self, index: int, x: Tensor) -> Tensor:
        """In 32 bits and plain PyTorch."""


class Dispatcher(Protocol):
    """A table inside a server."""

    table: Table
    reloads: Reloads

    @property
    def in_use(self) -> bool:
        """The experts have run with it, and it has not been refused."""

    def accepts(self, shape: Shape) -> bool: ...

    def give_up(self, error: Exception) -> None:
        """From now on it accepts nothing."""

    def tile(self, part: str, tokens: int) -> Config:
        """Empty for the default. The kernel that is launched next is checked against it."""

    def tell(self, tokens: int, followed: bool, detail: str) -> None:
        """What became of a range whose kernel is not launched by Triton."""


class Family(ABC):
    name: str
    weights: tuple[str, ...]
    # Each projection that has a tile of its own, with its matrices of `hidden` by `inner`.
    parts: dict[str, int]

    @abstractmethod
    def knobs(self, device: Device) -> Knobs:
        """With their values in rising order."""

    @abstractmethod
    def fits(self, tile: Config, part: str, tokens: int, shape: Shape, device: Device) -> bool:
        """False for what cannot run, or has no chance."""

    def extras(self, tokens: int) -> Config:
        """Knobs that belong to no projection. The best tiles are timed with and without them."""
        return {}

    def layer_kernels(self, shape: Shape, device: Device) -> list[Config]:
        """Other kernels for the whole layer. They are not screened, only timed as a layer."""
        return []

    def most_tokens(self, config: Config) -> int | None:
        """The largest batch of a layer kernel. A tile has no limit."""
        return None

    def tunes_dense(self, device: Device) -> bool:
        """Whether its models' dense projections have a candidate too."""
        return False

    def layout_knob(self, device: Device) -> str | None:
        """The knob whose value the stored weights must match."""
        return None

    def extra_bytes(self, table: Table) -> int:
        """Of GPU memory, for each layer."""
        return 0

    def files(self, table: Table) -> dict[str, object]:
        """JSON documents for the engine, by their paths from the table's folder."""
        return {}

    def variables(self, folder: Path) -> dict[str, str]:
        """What makes the engine read those."""
        return {}

    # The rest runs in the engine's process.

    @abstractmethod
    def padded(self, shape: Shape, device: Device) -> Shape:
        """As the engine holds it. Raises `InputError` if this engine or device will not do."""

    @abstractmethod
    def layer(self, shape: Shape, device: Device) -> Layer: ...

    def defaults(self, shape: Shape) -> tuple[Range, ...]:
        """The engine's choices for every size, if `files` needs them."""
        return ()

    @abstractmethod
    def serve(self, dispatcher: Dispatcher) -> None:
        """Before the weights are loaded."""


def tallest_block(tokens: int, shape: Shape) -> int:
    """A taller one holds mostly padding, even for an expert with thrice its share of the rows."""
    rows = min(tokens, 3 * tokens * shape.per_token // shape.experts)
    return max(32, 2 * rows)
