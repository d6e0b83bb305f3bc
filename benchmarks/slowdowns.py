"""Diagnoses chosen slowdowns of every step, on vLLM on a GPU, and measures their true gains.

python benchmarks/slowdowns.py OUT_DIR --models DIR [--only CASE...]   # all at once need 90 GB
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from stallscope import Load
from stallscope.lab.gpu_servers import LARGE, SMALL, start_in_parallel, vllm_gpu_command
from stallscope.lab.random.bench import Bench
from stallscope.lab.random.draws import OBJECTS, Drawn
from stallscope.lab.scoring.grading import grade_case
from stallscope.lab.scoring.printing import case_line
from stallscope.lab.scoring.truth import DRAWN, RUN_DIRECTORY, TRUTH_FILE, Truth
from stallscope.run.documents import replace_file

_FEW = Load(concurrency=4, requests=12, input_tokens=128, output_tokens=96)
_MANY = replace(_FEW, concurrency=32, requests=96)
_LONG = Load(requests=4, input_tokens=6000, output_tokens=32)


class Case(NamedTuple):
    model: str
    load: Load
    setting: Drawn

    def command(self, models, plain):
        env, *command = vllm_gpu_command(Path("vllm"), models / self.model)
        variables = filter(None, [self.setting.variable])
        return (env, *command) if plain else (env, *variables, *command, *self.setting.flags)


def _flag(name, value):
    return Drawn((name,), (name, value))


def _fields(**fields):
    return Drawn(tuple(fields), fields=tuple(fields.items()))


CASES = {
    "offload": Case(LARGE, replace(_FEW, output_tokens=16), _flag("--cpu-offload-gb", "2")),
    "chunks": Case(LARGE, _LONG, _flag("--max-num-batched-tokens", "64")),
    "schema": Case(SMALL, _MANY, _fields(response_format=OBJECTS["response_format"])),
    "logprobs": Case(SMALL, _MANY, _fields(logprobs=True, top_logprobs=20)),
    "processor": Case(SMALL, _MANY, _flag("--logits-processors", "regex_processor:BannedPhrases")),
    "blocking": Case(
        SMALL, _FEW, Drawn(("CUDA_LAUNCH_BLOCKING",), variable="CUDA_LAUNCH_BLOCKING=1")
    ),
    "capture": Case(SMALL, _MANY, _flag("--max-cudagraph-capture-size", "8")),
    "penalties": Case(SMALL, _MANY, _fields(presence_penalty=0.5, top_p=0.9)),
}


def measure(name, plain, faulty, out):
    """Leaves a case that `stallscope lab score` can diagnose again."""
    (_, load, setting), bench, directory = CASES[name], Bench(out, on_gpu=True), out / name
    # The first request with a field compiles its kernels.
    bench.time(faulty, replace(load, requests=load.concurrency, output_tokens=4), [setting])
    controls_ms = [bench.time(plain, load)]
    took_ms = bench.diagnose(faulty, load, [setting], directory / RUN_DIRECTORY)
    controls_ms.append(bench.time(plain, load))
    gain, noise = took_ms / fmean(controls_ms), max(controls_ms) / min(controls_ms)
    truth = Truth("vllm-gpu", 0, DRAWN + name, str(setting), (), gain, None, noise, setting.names)
    replace_file(directory / TRUTH_FILE, truth, pretty=True)
    return directory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    os.environ["PYTHONPATH"] = f"{Path(__file__).parent.resolve()}:{os.getenv('PYTHONPATH', '')}"
    pairs = {
        name: [CASES[name].command(options.models, plain) for plain in (True, False)]
        for name in options.only
    }
    commands = list({command for pair in pairs.values() for command in pair})
    with start_in_parallel(commands) as started:
        for name, pair in pairs.items():
            servers = [started[commands.index(command)] for command in pair]
            errors = [server for server in servers if isinstance(server, Exception)]
            print(*errors or [case_line(grade_case(measure(name, *servers, options.out)))])


if __name__ == "__main__":
    main()
