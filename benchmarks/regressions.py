"""Scores `compare`'s explanation, `bisect` and `gate` on real llama.cpp.

python benchmarks/regressions.py explain OUT_DIR CASES_DIR [SEEDS]   # of `lab random --only option`
python benchmarks/regressions.py bisect OUT_DIR CASES_DIR [SEEDS]
python benchmarks/regressions.py gate [TRIES]
python benchmarks/regressions.py versions OUT_DIR PROGRAM_A PROGRAM_B   # also of vLLM

A bad command has one slowdown of those cases, and harmless settings from its decoys.
"""

import itertools
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random

from stallscope import Load, ServerError, bisect, compare, diagnose, gate
from stallscope.comparison.conditions import option_name
from stallscope.experiments.edits import applied
from stallscope.lab import servers
from stallscope.lab.downloads import fetch_llama_server
from stallscope.lab.faults import cpu_quota
from stallscope.lab.processes import keeping_off_spare_cpu, spare_cpu
from stallscope.lab.random.cases import RandomCases
from stallscope.lab.scoring.api import parse_seeds
from stallscope.lab.scoring.truth import TRUTH_FILE, Truth
from stallscope.run.experiment import Change
from stallscope.run.stored import read_document

PORT = servers.free_port()
URL = f"127.0.0.1:{PORT}"
GOOD = ("taskset", "-c", str(spare_cpu()), *servers.llama_command("--port", str(PORT)))


def bad_commands(folder, seeds, harmless_count):
    """For each seed: a load, the culprit, and the command."""
    cases = RandomCases(None, None, "llama.cpp", fetch_llama_server(), 0)
    truths = [
        read_document(file, Truth, "") for file in sorted(Path(folder).glob(f"*/{TRUTH_FILE}"))
    ]
    drawn = [(truth, cases.draw(truth.seed, ["option"])) for truth in truths]
    slow = [
        (draw.works[0], found[0])
        for truth, draw in drawn
        if len(found := [one for one in draw.options if one.names[0] in truth.culprits]) == 1
    ]
    culprits = {one.names[0] for _, one in slow}
    for number in parse_seeds(seeds):
        work, culprit = slow[number % len(slow)]
        decoys = (draw for truth, draw in drawn if not truth.culprits)
        pool = {one.names[0]: one for draw in decoys for one in draw.options}
        harmless = [one for name, one in sorted(pool.items()) if name not in culprits]
        settings = [*Random(number).sample(harmless, harmless_count), culprit]
        Random(number).shuffle(settings)
        yield number, work.load, culprit, applied(GOOD, map(_as_change, settings))


def _as_change(drawn):
    """A flag of the good command would override a variable."""
    if not drawn.variable:
        return Change(drawn.flags)
    return Change(drop=drawn.names[:1], env=dict([drawn.variable.split("=")]))


def explain(out, folder, seeds="0-29"):
    for number, load, culprit, bad in bad_commands(folder, seeds, 5):
        sides = [Path(out, f"{number}-{side}") for side in "ab"]
        try:
            for command, side in zip((GOOD, bad), sides, strict=True):
                diagnose(URL, replace(load, warmup=0), launch=command, out=side, html=False)
        except ServerError as error:
            print(number, "skipped:", error)
            continue
        result = compare(*sides)
        named = result.explanation[0].difference if result.explanation else None
        right = named in map(option_name, culprit.names)
        outcome = "right" if right else "WRONG" if named else "unnamed"
        print(number, outcome, culprit, f"rest {result.unexplained_share:.0%}:", result.summary)


def search(out, folder, seeds="0-4"):
    for number, load, culprit, bad in bad_commands(folder, seeds, 11):
        result = bisect(URL, load, good=GOOD, bad=bad, out=Path(out, str(number)), html=False)
        counts = f"{len(result.differences)} differences, {result.starts} starts"
        print(number, culprit, counts, result.summary)


def versions(out, *programs):
    """Both run throughout, and are loaded in the order AB BA.

    Two releases of vLLM spend the same time in PyTorch, so its model is cut to two layers.
    """
    commands = [[program, *servers.llama_command()[1:]] for program in programs]
    load = Load(concurrency=2, requests=4, input_tokens=100, output_tokens=24)
    if is_vllm := Path(programs[0]).name == "vllm":
        cut = "--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers":2}'
        commands = [servers.vllm_cpu_command(Path(one), *cut, slots=32) for one in programs]
        load = Load(concurrency=32, requests=64, input_tokens=4, output_tokens=16)
    with ExitStack() as stack:
        started = (servers.serve(one, cpus={spare_cpu()}, probed=is_vllm) for one in commands)
        sides = list(zip("ab", map(stack.enter_context, started), strict=True))
        for number in range(8):
            for side, server in sides[:: -1 if number % 2 else 1]:
                run = Path(out, side, str(number))
                diagnose(server.url, replace(load, endpoint="completions"), out=run, html=False)
    result = compare(Path(out, "a"), Path(out, "b"))
    print(f"rest {result.unexplained_share:.0%}:", result.summary, *result.explanation, sep="\n")


def gates(tries=20):
    """A server idles between requests, so this quota makes them about a tenth longer."""
    load = Load(input_tokens=4, output_tokens=12, endpoint="completions")
    with servers.llama_server() as a, servers.llama_server() as b:
        for _, planted in itertools.product(range(int(tries)), (True, False)):
            with cpu_quota(b, 1 / 1.125) if planted else nullcontext():
                result = gate(a.url, b.url, load)
            took = f"{result.pairs} pairs, {result.seconds:.0f} s"
            print("planted" if planted else "same", result.verdict, took, result.summary)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    measures = {"explain": explain, "bisect": search, "versions": versions, "gate": gates}
    with keeping_off_spare_cpu():
        measures[sys.argv[1]](*sys.argv[2:])
