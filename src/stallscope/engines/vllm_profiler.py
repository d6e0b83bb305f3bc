"""vLLM's PyTorch profiler, which must be configured when the server starts."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath

import msgspec

from stallscope.engines.flags import flag_values
from stallscope.engines.profiler import Profiler
from stallscope.engines.replies import decoded

_FLAG = "--profiler-config"


class _Config(msgspec.Struct):
    torch_profiler_dir: str


def _folder(arguments: Sequence[str]) -> str | None:
    folder = None
    for flag, value in flag_values(arguments).items():
        if flag.replace("_", "-") == f"{_FLAG}.torch-profiler-dir":
            folder = value
        elif flag == _FLAG and (config := decoded(value, _Config)):
            folder = config.torch_profiler_dir
    return folder


def _flags(command: Sequence[str], folder: str) -> list[str]:
    names = [PurePath(word).name for word in command]
    serves = ("vllm", "serve") in pairwise(names)
    serves |= any(word.startswith("vllm.entrypoints.") for word in command)
    if not serves or any(flag.startswith(_FLAG) for flag in flag_values(command)):
        return []
    # Stacks would make the host three times as slow, and the summary tables take long to compute.
    config = {
        "profiler": "torch",
        "torch_profiler_dir": folder,
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return [_FLAG, msgspec.json.encode(config).decode()]


PROFILER = Profiler(
    start_route="/start_profile",
    stop_route="/stop_profile",
    enable=f"{_FLAG}.profiler=torch {_FLAG}.torch_profiler_dir=DIR",
    folder=_folder,
    flags=_flags,
)
