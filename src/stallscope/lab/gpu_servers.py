"""vLLM on a GPU: real architectures with random weights, each on a part of the card."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stallscope.errors import InputError, ServerError
from stallscope.lab import faults
from stallscope.lab.cgroups import tree_of
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import VLLM_ENVIRONMENT, LabServer, starting
from stallscope.launch.log import log_tail
from stallscope.load.options import Load
from stallscope.workflows.api import bench

# The first is host-bound, and the second GPU-bound.
SMALL, LARGE = "qwen2.5-0.5b", "qwen3-8b"

_CACHE_BYTES = {SMALL: 10**9, LARGE: 3 * 10**9}
_CONTEXT_TOKENS = {SMALL: 32768, LARGE: 16384}
# Triton compiles during inference, for each new kind of batch and request.
_WARM_UPS = (
    Load(concurrency=(1, 2, 3, 8, 16, 32), requests=32, input_tokens="8-256", output_tokens=4),
    Load(requests=2, input_tokens=3000, output_tokens=4),
    Load(requests=2, output_tokens=4, endpoint="completions", extra_body=faults.HEAVY_SAMPLING),
)


def check_models(models: Path | None) -> Path:
    if not (models and all((models / name / "config.json").is_file() for name in (SMALL, LARGE))):
        raise InputError(
            f"--models must name a folder with the folders {SMALL} and {LARGE}, "
            "each with that model's config.json and tokenizer"
        )
    return models


def vllm_gpu_command(executable: Path, model: Path, *flags: str, slots: int = 64) -> list[str]:
    return [
        *("env", *(f"{name}={value}" for name, value in VLLM_ENVIRONMENT.items())),
        *(str(executable), "serve", str(model), "--served-model-name", "m"),
        *("--load-format", "dummy", "--attention-backend", "TRITON_ATTN"),
        *("--max-model-len", str(_CONTEXT_TOKENS[model.name]), "--max-num-seqs", str(slots)),
        *("--kv-cache-memory-bytes", str(_CACHE_BYTES[model.name])),
        *("--gpu-memory-utilization", "0.1", *flags),
    ]


@contextmanager
def start_in_parallel(commands: Sequence[Sequence[str]]) -> Iterator[list[LabServer | ServerError]]:
    """Probed and warm servers. A start takes minutes, most of them on one CPU."""
    with ExitStack() as stack:
        yield when_warm([stack.enter_context(starting(one, probed=True)) for one in commands])


def when_warm(waits: Sequence[Callable[[], LabServer]]) -> list[LabServer | ServerError]:
    def prepare(when_ready: Callable[[], LabServer]) -> LabServer | ServerError:
        try:
            return warmed(when_ready(), _WARM_UPS)
        except ServerError as error:
            return error

    # Without a `with`, which would wait for servers that an interrupt is about to end.
    pool = ThreadPoolExecutor(max(len(waits), 1))
    servers = list(pool.map(prepare, waits))
    pool.shutdown()
    for server in servers:
        if isinstance(server, LabServer):
            # The engine's loop alone. An idle one sleeps, so they can share the CPU.
            os.sched_setaffinity(engine_pid(server), {spare_cpu()})
    return servers


def engine_pid(server: LabServer) -> int:
    engines = (process.pid for process in tree_of(server.pid) if "EngineCor" in process.name())
    return next(engines, server.pid)


def warmed(server: LabServer, loads: Sequence[Load]) -> LabServer:
    for load in loads:
        with tempfile.TemporaryDirectory() as out:
            if error := bench(server.url, load, out=out, html=False).error:
                raise ServerError(f"{error}. The log ends:\n{log_tail(server.log)}")
    return server
