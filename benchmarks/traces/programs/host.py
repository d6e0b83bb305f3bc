"""Programs in which the GPU waits for its host."""

import time
from collections.abc import Iterator
from itertools import chain, repeat

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu
from torch.utils.data import DataLoader

from .parts import DEVICE, Step, captured, dense_work, host_work, random


class _Decoder:
    def __init__(self, size: float) -> None:
        self.width = 2048
        self.layers = [
            (random(self.width, 4 * self.width), random(4 * self.width, self.width))
            for _ in range(round(48 * size))
        ]
        self.start = random(1, self.width)
        self.token = torch.zeros(1, dtype=torch.long, device=DEVICE)

    def through(self, hidden: Tensor, layers: slice) -> Tensor:
        for up, down in self.layers[layers]:
            hidden = hidden + silu(rms_norm(hidden, (self.width,)) @ up) @ down
        return hidden

    def sample(self, hidden: Tensor) -> Tensor:
        return self.token.copy_(hidden.argmax(-1))


def blocking_copy(size: float) -> dict[str, Step]:
    """A table on the host is looked up in the middle of the forward pass."""
    model = _Decoder(size)
    table = random(model.width, model.width).cpu()
    row = random(1, model.width)

    def look_up() -> Tensor:
        return row.copy_(table[model.token.cpu()])

    def forward(midway: Step = lambda: None) -> Tensor:
        hidden = model.through(model.start, slice(4))
        midway()
        return model.sample(model.through(hidden + row, slice(4, None)))

    graph = captured(forward)
    return {
        "faulty": lambda: forward(look_up),
        "moved": lambda: (look_up(), forward()),
        "fixed": lambda: (look_up(), graph()),
    }


def eager_launches(size: float) -> dict[str, Step]:
    model = _Decoder(size)

    def forward() -> Tensor:
        return model.sample(model.through(model.start, slice(None)))

    graph = captured(forward)
    return {
        "faulty": lambda: (forward(), model.token.item()),
        "fixed": lambda: (graph(), model.token.item()),
    }


def tiny_graph(size: float) -> dict[str, Step]:
    """A small model runs in a graph, but its sampler does not."""
    model = _Decoder(size / 6)
    hidden = model.start.clone()

    def forward() -> Tensor:
        return hidden.copy_(model.through(model.start, slice(None)))

    def sample() -> Tensor:
        scores = hidden.float()
        for _ in range(16):
            scores = (scores - scores.amax()).exp()
        return model.sample(scores)

    graph, whole = captured(forward), captured(lambda: (forward(), sample()))
    return {
        "faulty": lambda: (graph(), sample().item()),
        "fixed": lambda: (whole(), model.token.item()),
    }


def read_back(size: float) -> dict[str, Step]:
    """The host reads each step's loss before it prepares the next."""
    forward, bias = dense_work(5), torch.zeros(8, device=DEVICE)

    def step() -> Tensor:
        host_work(3 * size)
        return forward(bias).sum()

    return {"faulty": lambda: step().item(), "fixed": step}


def copied_weights(size: float) -> dict[str, Step]:
    """Weights are brought from the host for every step, where they could stay on the GPU."""
    forward, bias = dense_work(3), torch.zeros(8, device=DEVICE)
    offloaded = torch.zeros(round(size * 2**26), dtype=torch.bfloat16).pin_memory()
    resident = offloaded.to(DEVICE)
    return {
        "faulty": lambda: (resident.copy_(offloaded, non_blocking=True), forward(bias)),
        "fixed": lambda: forward(bias),
    }


class _SlowStorage:
    def __init__(self, item_s: float) -> None:
        self._item_s = item_s

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> float:
        time.sleep(self._item_s)
        return float(index)


def starving_loader(size: float) -> dict[str, Step]:
    forward = dense_work(8)

    def training(workers: int) -> Step:
        loader = DataLoader(_SlowStorage(0.005 * size), batch_size=4, num_workers=workers)
        batches: Iterator[Tensor] = chain.from_iterable(repeat(loader))
        return lambda: forward(next(batches).float().to(DEVICE, non_blocking=True))

    return {"faulty": training(workers=0), "fixed": training(workers=6)}
