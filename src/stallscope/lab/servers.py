"""Real engines on the loopback interface."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from stallscope.engines.address import parse_address
from stallscope.errors import ServerError
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server, fetch_model_files
from stallscope.lab.processes import child, spare_cpu
from stallscope.launch.cleanup import temporary_folder
from stallscope.launch.log import log_tail
from stallscope.launch.plugin import Plugins, probe_environment

# A KV cache of 224 tokens.
SMALL_CPU_CACHE = ("--max-model-len=128", "--block-size=32", "--num-gpu-blocks-override=7")
SMALL_SGLANG_CACHE = ("--context-length=128", "--max-total-tokens=224")

SGLANG_FAULTS = {"sglang.srt.plugins": {"stallscope-lab": "stallscope.lab.sglang_faults:register"}}

_START_TIMEOUT_S = 600

# The development routes let the lab call its faults in a worker.
VLLM_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_SERVER_DEV_MODE": "1"}
_VLLM_CPU_ENVIRONMENT = {
    **VLLM_ENVIRONMENT,
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # An API server and an engine process, without a third process for the worker.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Lets data-parallel engines share one NUMA node.
    "VLLM_CPU_SIM_MULTI_NUMA": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
_SGLANG_CPU_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


@dataclass(frozen=True)
class LabServer:
    url: str
    pid: int
    log: IO[bytes]
    # It has the plugin of `sglang_faults`.
    calls_by_request: bool = False

    def read_log(self) -> str:
        size_bytes = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), size_bytes, 0).decode(errors="replace")


def llama_server(
    *flags: str, slots: int = 4, threads: int = 1, metrics: bool = True, model: Path | None = None
) -> AbstractContextManager[LabServer]:
    """llama.cpp with a 135M model, pinned to one CPU."""
    command = llama_command(*flags, slots=slots, threads=threads, metrics=metrics, model=model)
    return serve(command, cpus={spare_cpu()})


def llama_command(
    *flags: str, slots: int = 4, threads: int = 1, metrics: bool = True, model: Path | None = None
) -> list[str]:
    return [
        *(str(fetch_llama_server()), "--model", str(model or fetch_gguf()), "--alias", "smollm2"),
        *("--parallel", str(slots), "--ctx-size", str(2048 * slots), "--threads", str(threads)),
        *("--offline", "--cache-ram", "0", *(["--metrics"] if metrics else []), *flags),
    ]


def vllm_cpu_command(executable: Path, *flags: str, slots: int = 4) -> list[str]:
    """vLLM with the same model, from the environment that `make test-vllm` builds."""
    return [
        *("env", *(f"{name}={value}" for name, value in _VLLM_CPU_ENVIRONMENT.items())),
        *(str(executable), "serve", str(fetch_model_files()), "--served-model-name", "smollm2"),
        *("--enforce-eager", '-cc.custom_ops=["none"]', "--dtype", "float32"),
        *("--max-model-len", "2048", "--max-num-batched-tokens", "256"),
        *("--max-num-seqs", str(slots), "--kv-cache-memory-bytes", str(2**28), *flags),
    ]


def vllm_cpu_server(
    executable: Path, *flags: str, slots: int = 4, probed: bool = False
) -> AbstractContextManager[LabServer]:
    command = vllm_cpu_command(executable, *flags, slots=slots)
    return serve(command, cpus={spare_cpu()}, probed=probed)


def sglang_cpu_command(executable: Path, scratch: Path, *flags: str, slots: int = 4) -> list[str]:
    """SGLang with the same model. Its rendezvous is a file, since TCP would bind every address."""
    environment = _SGLANG_CPU_ENVIRONMENT | {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (scratch / "store").as_uri()
    }
    return [
        *("env", *(f"{name}={value}" for name, value in environment.items())),
        *(str(executable), "serve", "--model-path", str(fetch_model_files())),
        *("--served-model-name", "smollm2", "--enable-metrics", "--sleep-on-idle"),
        *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
        *("--context-length", "2048", "--chunked-prefill-size", "256"),
        *("--max-running-requests", str(slots), "--max-total-tokens", "5760", *flags),
    ]


@contextmanager
def sglang_cpu_server(
    executable: Path, *flags: str, slots: int = 4, probed: bool = False
) -> Iterator[LabServer]:
    with temporary_folder() as scratch:
        command = sglang_cpu_command(executable, Path(scratch), *flags, slots=slots)
        cpus = {spare_cpu()}
        with starting(command, cpus=cpus, probed=probed, plugins=SGLANG_FAULTS) as when_ready:
            yield replace(when_ready(), calls_by_request=probed)


@contextmanager
def serve(
    command: Sequence[str], *, cpus: Collection[int] = (), probed: bool = False
) -> Iterator[LabServer]:
    """Runs a server that takes --host and --port, from when it is ready until the block ends."""
    with starting(command, cpus=cpus, probed=probed) as when_ready:
        yield when_ready()


@contextmanager
def starting(
    command: Sequence[str],
    port: int | None = None,
    *,
    cpus: Collection[int] = (),
    probed: bool = False,
    plugins: Plugins | None = None,
    timeout_s: float = _START_TIMEOUT_S,
) -> Iterator[Callable[[], LabServer]]:
    """Yields a function that waits for the server. Without `port`, the command is given one."""
    if port is None:
        port = free_port()
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    probing: AbstractContextManager[dict[str, str]]
    probing = probe_environment(plugins) if probed else nullcontext({})
    with (
        tempfile.TemporaryFile() as log,
        probing as environment,
        child(command, cpus=cpus, log=log, environment=environment) as process,
    ):
        server = LabServer(f"http://127.0.0.1:{port}", process.pid, log)

        def when_ready() -> LabServer:
            if not _becomes_ready(server, process, timeout_s):
                raise ServerError(f"the server did not start. Its log ends:\n{log_tail(log)}")
            return server

        yield when_ready


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_healthy(server: LabServer) -> bool:
    with suppress(OSError):
        return parse_address(server.url).get("/health", timeout_s=5).status == 200
    return False


def _becomes_ready(server: LabServer, process: subprocess.Popen[bytes], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while process.poll() is None and time.monotonic() < deadline:
        if is_healthy(server):
            return True
        time.sleep(0.1)
    return False
