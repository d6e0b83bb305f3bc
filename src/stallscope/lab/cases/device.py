"""Faults that need a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

from stallscope.lab import faults
from stallscope.lab.cases.loads import with_model, with_streams
from stallscope.lab.cases.setup import GPU, Kind, Setup, Target, Variants
from stallscope.lab.gpu_servers import LARGE, SMALL
from stallscope.lab.timing import draw_timing, switched
from stallscope.units import counted


def heavy_neighbour(rng: Random, setup: Setup) -> Variants:
    choices, streams = rng.randint(6, 12), rng.randint(1, 2)
    setup = with_streams(with_model(setup, SMALL), rng.choice([2, 4, 8]))
    sampling = faults.HEAVY_SAMPLING | {"n": choices}
    faulty = setup.with_fault(
        lambda at: faults.other_client(
            at.server, input_tokens=128, output_tokens=128, streams=streams, sampling=sampling
        )
    )
    return Variants(
        f"{counted(streams, 'other client')} with n={choices} and logprobs", faulty, setup
    )


def eager(rng: Random, setup: Setup) -> Variants:
    # It is ten times slower, so the load is short.
    streams = rng.choice([1, 2, 8])
    setup = with_streams(with_model(setup, SMALL).with_load(output_tokens=48), streams)
    setup = setup.with_load(requests=3 * streams)
    return Variants("--enforce-eager", setup.with_server("--enforce-eager"), setup)


def shared_gpu(rng: Random, setup: Setup) -> Variants:
    setup = with_model(setup, LARGE)
    timing = draw_timing(rng, setup.span_s)

    @contextmanager
    def inject(target: Target) -> Iterator[None]:
        stop = faults.stopper([target.gpu_neighbour()])
        with switched(lambda on: stop(not on), timing, target.began):
            yield

    return Variants(f"another process on the GPU {timing}", setup.with_fault(inject), setup)


def waiting_sampler(rng: Random, setup: Setup) -> Variants:
    setup = with_model(setup, LARGE)
    faulty = setup.with_fault(lambda at: faults.worker_fault(at.server, "synchronise_in_sampler"))
    return Variants("the sampler reads its tokens back", faulty, setup)


def new_kernels(rng: Random, setup: Setup) -> Variants:
    every_s = round(rng.uniform(0.1, 0.4), 2)
    faulty = setup.with_fault(lambda at: faults.worker_fault(at.server, "compile_anew", every_s))
    return Variants(f"a kernel is specialised anew after {every_s} s", faulty, setup)


KINDS = (
    Kind("heavy-neighbour", "heavy-sampling", heavy_neighbour, (GPU,)),
    Kind("shared-gpu", "gpu-contention", shared_gpu, (GPU,), ("PyTorch",)),
    Kind("eager", "launch-bound", eager, (GPU,)),
    Kind("waiting-sampler", "host-sync", waiting_sampler, (GPU,)),
    Kind("new-kernels", "jit-compile", new_kernels, (GPU,)),
)
