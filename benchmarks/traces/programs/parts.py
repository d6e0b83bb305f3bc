"""What the programs are built from."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[], object]


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape: int) -> Tensor:
    kind = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    return torch.randn(shape, device=DEVICE, dtype=kind) / shape[-1] ** 0.5


def dense_work(ms: float) -> Callable[[Tensor], Tensor]:
    """Matrix products that take about so long on an H100, or on one core."""
    width, each_ms = (4096, 0.2) if DEVICE == "cuda" else (256, 0.5)
    weight, rows = random(width, width), random(width, width)

    def forward(bias: Tensor) -> Tensor:
        hidden = rows
        for _ in range(max(round(ms / each_ms), 1)):
            hidden = hidden @ weight
        return hidden[0, : len(bias)].float() + bias

    return forward


def host_work(ms: float) -> None:
    """Stands for Python that builds inputs. It takes as long on any host."""
    until = time.perf_counter() + ms / 1000
    while time.perf_counter() < until:
        pass


def captured(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # A graph does not keep the tensors that it reads alive, but `step` does.
    return lambda: (graph.replay(), step)


def wait_for_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
