"""Times every variant of the programs without the profiler, and then traces each.

    python -m benchmarks.traces.programs OUT_DIR [--size X] [--only NAME...] [--no-shapes]

Each program gets a folder with `step_ms.json` and a folder of traces for each variant.
"""

import argparse
import importlib
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import profile, schedule

from .parts import DEVICE, Step, wait_for_device

_BY_MODULE = {
    "host": (
        "blocking_copy",
        "eager_launches",
        "tiny_graph",
        "read_back",
        "copied_weights",
        "starving_loader",
    ),
    "device": ("small_kernels", "pinned_reads", "poor_tiles"),
    "ranks": ("early_receive", "late_rank", "large_messages"),
}
_ROUNDS = 5
_STEPS_IN_ROUND = 16
_WARM_STEPS = 3
_TRACED_STEPS = 8


def _step_ms(variants: dict[str, Step]) -> dict[str, float]:
    rounds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(_ROUNDS):
        for name, step in variants.items():
            for _ in range(_WARM_STEPS):
                step()
            wait_for_device()
            start = time.perf_counter()
            for _ in range(_STEPS_IN_ROUND):
                step()
            wait_for_device()
            rounds[name].append((time.perf_counter() - start) * 1000 / _STEPS_IN_ROUND)
    return {name: statistics.median(times) for name, times in rounds.items()}


def _trace(step: Step, file: Path, shapes: bool) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    plan = schedule(wait=0, warmup=_WARM_STEPS, active=_TRACED_STEPS, repeat=1)
    with profile(schedule=plan, record_shapes=shapes) as profiler:
        for number in range(1, _WARM_STEPS + _TRACED_STEPS + 1):
            step()
            if number == _WARM_STEPS:
                wait_for_device()
            profiler.step()
    profiler.export_chrome_trace(str(file))


def _record(rank: int, modules: list[str], options: argparse.Namespace) -> None:
    programs = {
        name: getattr(importlib.import_module(f"{__package__}.{module}"), name)(options.size)
        for module in modules
        for name in _BY_MODULE[module]
        if name in options.only
    }
    # All timing comes first, since the profiler leaves launches slower than it found them.
    times = {name: _step_ms(variants) for name, variants in programs.items()}
    for name, variants in programs.items():
        for variant, step in variants.items():
            _trace(step, options.out / name / variant / f"rank{rank}.json.gz", options.shapes)
        if not rank:
            (options.out / name / "step_ms.json").write_text(json.dumps(times[name]))
            print(name, times[name], flush=True)


def _record_as_rank(rank: int, rendezvous: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": "1"}
    dist.init_process_group(options.backend, f"file://{rendezvous}/ranks", rank=rank, world_size=2)
    _record(rank, ["ranks"], options)
    dist.destroy_process_group()


def main() -> None:
    names = [name for module in _BY_MODULE.values() for name in module]
    on_cpu = ["starving_loader", *_BY_MODULE["ranks"]]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=float, default=1.0, help="scales each model or fault")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names if DEVICE == "cuda" else on_cpu
    )
    parser.add_argument("--no-shapes", dest="shapes", action="store_false")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    options = parser.parse_args()
    if taken := [name for name in options.only if (options.out / name).exists()]:
        parser.error(f"{options.out / taken[0]} already exists and is never overwritten")
    if set(options.only) & set(_BY_MODULE["ranks"]):
        # Under its own name, so that the new processes can import it.
        as_rank = importlib.import_module(f"{__package__}.__main__")._record_as_rank
        with tempfile.TemporaryDirectory() as rendezvous:
            torch.multiprocessing.spawn(as_rank, (rendezvous, options), nprocs=2)
    _record(0, ["host", "device"], options)


if __name__ == "__main__":
    main()
