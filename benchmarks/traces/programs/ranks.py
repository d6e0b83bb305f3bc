"""Programs of two processes. They run on CPUs too."""

from functools import partial

import torch
import torch.distributed as dist

from .parts import DEVICE, Step, dense_work, host_work, wait_for_device


def early_receive(size: float) -> dict[str, Step]:
    """The second stage receives the first one's metadata before it prepares its own input."""
    first = dist.get_rank() == 0
    slow, fast = dense_work(3), dense_work(1.5)
    metadata, hidden = torch.zeros(1), torch.zeros(256)

    def step(prepares_first: bool, faster: bool) -> None:
        forward = fast if faster else slow
        if first:
            host_work(6 * size)
            result = forward(hidden.to(DEVICE))
            dist.send(metadata, 1)
            dist.send(result.cpu(), 1)
            dist.recv(hidden, 1)
            return
        steps: list[Step] = [partial(dist.recv, metadata, 0), partial(host_work, 6 * size)]
        for part in reversed(steps) if prepares_first else steps:
            part()
        dist.recv(hidden, 0)
        dist.send(forward(hidden.to(DEVICE)).cpu(), 0)

    return {
        "faulty": partial(step, False, False),
        "fixed": partial(step, True, False),
        "faster": partial(step, False, True),
        "both": partial(step, True, True),
    }


def late_rank(size: float) -> dict[str, Step]:
    """One rank has more to do on its host before each all-reduce."""
    forward, bias = dense_work(1), torch.zeros(256, device=DEVICE)

    def step(extra_ms: float) -> None:
        host_work(4 + extra_ms * dist.get_rank())
        dist.all_reduce(forward(bias))
        wait_for_device()

    return {"faulty": partial(step, 8 * size), "fixed": partial(step, 0)}


def large_messages(size: float) -> dict[str, Step]:
    """Gradients cross a socket, where the fix sends next to nothing, as a fast link would take."""
    forward, bias = dense_work(1), torch.zeros(256, device=DEVICE)
    gradients = torch.zeros(round(size * 2**22), device=DEVICE)

    def step(count: int) -> None:
        host_work(8)
        forward(bias)
        dist.all_reduce(gradients[:count])
        wait_for_device()

    return {"faulty": partial(step, len(gradients)), "fixed": partial(step, 256)}
