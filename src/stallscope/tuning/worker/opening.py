"""Finds out whether this host can tune a kernel, and says what is missing if it cannot."""

import importlib.util
import os
import statistics
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from stallscope.errors import InputError
from stallscope.run.tuning import Device
from stallscope.tuning.engine import this_target
from stallscope.tuning.families import family_named
from stallscope.tuning.worker.protocol import Open, Opened, in_brief

if TYPE_CHECKING:
    from stallscope.tuning.worker.bench import Bench

_KNOWN = "vllm 0.26 to 0.36"
_BUSY_PERCENT = 20
_MOST_COMPILERS = 32


def open_bench(request: Open) -> tuple["Bench", Opened]:
    _require_gpu()
    import torch
    from vllm.plugins import load_general_plugins

    from stallscope.tuning.worker.bench import Bench

    # Whatever they change in the server is part of its default.
    load_general_plugins()
    family, device = family_named(request.kernel), _device()
    compilers = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
    try:
        importlib.import_module("triton.runtime.jit").JITFunction._do_compile  # noqa: B018
        shape = family.padded(request.shape, device)
        bench = Bench(family, shape, device, compilers)
        return bench, Opened(
            this_target(family.name, shape), device, family.defaults(shape), compilers
        )
    except torch.OutOfMemoryError as error:
        raise InputError("the GPU has too little free memory; stop its server first") from error
    except (ImportError, AttributeError, TypeError) as error:
        versions = this_target(family.name, request.shape).versions.items()
        raise InputError(
            f"{family.name} of {' with '.join(map(' '.join, versions))} is not known "
            f"({in_brief(error)}); that of {_KNOWN} is"
        ) from error


def _require_gpu() -> None:
    if missing := [n for n in ("vllm", "torch", "triton") if not importlib.util.find_spec(n)]:
        raise InputError(
            f"tuning needs a GPU and vLLM's packages, and {sys.executable} lacks "
            f"{', '.join(missing)}; name the Python that runs vLLM with --python"
        )
    import torch

    if not torch.cuda.is_available():
        raise InputError(
            f"tuning needs a GPU, and PyTorch {torch.__version__} finds none; run it on the "
            "server's host. `stallscope tune table` needs none"
        )
    if (percent := _utilisation()) > _BUSY_PERCENT:
        raise InputError(
            f"the GPU is {percent:.0f}% busy, so tuning would slow that work and mismeasure its "
            "own; stop it, or choose another GPU with CUDA_VISIBLE_DEVICES"
        )


def _utilisation() -> float:
    import torch

    readings = []
    # It needs the vendor's management library.
    with suppress(Exception):
        for _ in range(5):
            readings.append(torch.cuda.utilization())
            time.sleep(0.1)
    return float(statistics.median(readings or [0]))


def _device() -> Device:
    import torch
    from triton.runtime import driver

    index, arch = torch.cuda.current_device(), driver.active.get_current_target().arch
    return Device(
        arch=f"sm{arch}" if isinstance(arch, int) else arch,
        shared_bytes=driver.active.utils.get_device_properties(index)["max_shared_mem"],
        l2_bytes=torch.cuda.get_device_properties(index).L2_cache_size,
    )
