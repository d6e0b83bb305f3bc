"""Tunes gpt-oss-20b through a real vLLM server on a GPU, as it is and with faults planted.

Usage: server.py MODEL OUT STEP...

MODEL is a folder with the model's config.json and a tokenizer. The steps:

    whole      search and validate
    short      the same, with a search of 45 s up to 64 tokens, and beside Marlin
    healthy    diagnose the server as it is
    planted    diagnose a bad tile, tune from that run, and diagnose with the table
    overreach  validate a table that is right up to 4 tokens, and bad above (after `whole`)
"""

import json
import os
import sys
import time
from pathlib import Path

import moe_lab
from msgspec.structs import replace

from stallscope import Load, diagnose, tune, validate_table
from stallscope.cli.output import Form, print_result
from stallscope.lab.servers import free_port
from stallscope.run.tuning import Range
from stallscope.tuning.tables import read_table, write_table

BAD = {"block_m": 64, "block_k": 64, "num_stages": 2}
GRAPHS = "1 2 4 8 16 32 64 128 256"
PORT = free_port()


def command(model, **variables):
    return [
        *("env", *(f"{name}={value}" for name, value in variables.items())),
        *f"vllm serve {model} --served-model-name m --host 127.0.0.1 --port {PORT}".split(),
        *("--load-format", "dummy", "--attention-backend", "TRITON_ATTN"),
        *("--max-model-len", "4096", "--max-num-seqs", "32", "--gpu-memory-utilization", "0.9"),
        *("--cudagraph-capture-sizes", *GRAPHS.split()),
    ]


def shown(result):
    print_result(result, Form(verbose=True))
    sys.stdout.flush()
    return result


def diagnosed(launch, out):
    load = Load(endpoint="completions", requests=8, input_tokens=8, output_tokens=128, warmup=2)
    return shown(diagnose(f"127.0.0.1:{PORT}", load, launch=launch, out=out, html=False))


def whole(model, out):
    shown(tune(model, launch=command(model), out=out / "whole", html=False, announce=print))


def short(model, out):
    options = {"tokens": (1, 2, 4, 8, 16, 32, 64), "time_budget": 45, "html": False}
    options["backends"] = ("marlin",)
    shown(tune(model, launch=command(model), out=out / "short", announce=print, **options))


def healthy(model, out):
    diagnosed(command(model), out / "healthy")


def planted(model, out):
    os.environ[moe_lab.BAD_TILE] = json.dumps(BAD)
    diagnosis = diagnosed(command(model), out / "planted")
    tuned = shown(tune(diagnosis.run, out=out / "planted-tuned", html=False, announce=print))
    diagnosed(command(model, **tuned.variables), out / "recovered")
    del os.environ[moe_lab.BAD_TILE]


def overreach(model, out):
    table = read_table(out / "whole")
    ranges = (Range(1, 4, table.tuned[0].config), Range(5, 32, BAD))
    write_table(replace(table, table=ranges), out / "overreach-table")
    options = {"out": out / "overreach", "html": False, "announce": print}
    shown(validate_table(out / "overreach-table", command(model), **options))


if __name__ == "__main__":
    moe_lab.install()
    for step in sys.argv[3:]:
        started = time.monotonic()
        globals()[step](sys.argv[1], Path(sys.argv[2]))
        print(f"{step} took {time.monotonic() - started:.0f} s", flush=True)
