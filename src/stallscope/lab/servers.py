"""Real engines on the loopback interface."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stallscope.engines.address import parse_address
from stallscope.errors import ServerError
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server, fetch_model_files
from stallscope.lab.processes import child, spare_cpu

_START_TIMEOUT_S = 600

_VLLM_CPU_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # An API server and an engine process, without a third process for the worker.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONDONTWRITEBYTECODE": "",
}


@dataclass(frozen=True)
class LabServer:
    url: str
    pid: int


def llama_server(
    *flags: str, slots: int = 4, threads: int = 1, metrics: bool = True
) -> AbstractContextManager[LabServer]:
    """llama.cpp with a 135M model, pinned to one CPU."""
    command = [
        *(str(fetch_llama_server()), "--model", str(fetch_gguf()), "--alias", "smollm2"),
        *("--parallel", str(slots), "--ctx-size", str(2048 * slots), "--threads", str(threads)),
        *("--offline", "--cache-ram", "0", *(["--metrics"] if metrics else []), *flags),
    ]
    return serve(command, cpus={spare_cpu()})


def vllm_cpu_server(executable: Path, *, slots: int = 4) -> AbstractContextManager[LabServer]:
    """vLLM with the same model, from the environment that `make test-vllm` builds."""
    command = [
        *(str(executable), "serve", str(fetch_model_files()), "--served-model-name", "smollm2"),
        *("--enforce-eager", '-cc.custom_ops=["none"]', "--dtype", "float32"),
        *("--max-model-len", "2048", "--max-num-batched-tokens", "256"),
        *("--max-num-seqs", str(slots), "--kv-cache-memory-bytes", str(2**28)),
    ]
    return serve(command, cpus={spare_cpu()}, environment=_VLLM_CPU_ENVIRONMENT)


@contextmanager
def serve(
    command: Sequence[str],
    *,
    cpus: Collection[int] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[LabServer]:
    """Runs a server that takes --host and --port, from when it is ready until the block ends."""
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        child(command, cpus=cpus, log=log, environment=environment) as process,
    ):
        server = LabServer(f"http://127.0.0.1:{port}", process.pid)
        if not _becomes_ready(server, process):
            log.seek(0)
            last_words = log.read()[-2000:].decode(errors="replace")
            raise ServerError(f"{command[0]} did not start. Its log ends:\n{last_words}")
        yield server


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _becomes_ready(server: LabServer, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            if parse_address(server.url).get("/health", timeout_s=5).status == 200:
                return True
        time.sleep(0.1)
    return False
