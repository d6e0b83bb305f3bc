"""Writes the defaults that each engine states into the package. `make defaults` runs it."""

from pathlib import Path

import msgspec

from stallscope.lab.downloads import fetch_llama_server
from stallscope.lab.random.options import as_defaults, read_options

ROOT = Path(__file__).parents[1]


def stated_by(engine):
    program = (
        fetch_llama_server() if engine == "llama.cpp" else ROOT / f".venv-{engine}/bin/{engine}"
    )
    return as_defaults(read_options(engine, program))


if __name__ == "__main__":
    for engine in ("llama.cpp", "vllm", "sglang"):
        text = msgspec.json.encode(stated_by(engine), order="sorted").replace(b'",', b'",\n')
        (ROOT / f"src/stallscope/engines/default_options/{engine}.json").write_bytes(text + b"\n")
