"""`lab random`."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from stallscope.errors import InputError, Interrupted, ServerError
from stallscope.lab.cases.setup import GPU, LLAMA, SGLANG
from stallscope.lab.downloads import fetch_llama_server
from stallscope.lab.random.bench import Bench
from stallscope.lab.random.cases import SOURCES, RandomCases
from stallscope.lab.scoring.api import check_start, engine_named, find_program, parse_seeds
from stallscope.lab.scoring.card import Scorecard, ScoredCase, build_scorecard
from stallscope.lab.scoring.grading import grade_case

_REASON_LENGTH = 160


def run_random_lab(
    engine: str,
    seeds: str,
    out: Path,
    *,
    only: Sequence[str] = (),
    decoys: float = 0.25,
    vllm: Path | None = None,
    sglang: Path | None = None,
    progress: Callable[[ScoredCase], None] = lambda case: None,
) -> Scorecard:
    """Each seed is a draw. Most do nothing, and a share of those are diagnosed as `decoys`."""
    name, numbers = engine_named(engine), parse_seeds(seeds)
    possible = [source for source in SOURCES if source != "function" or name != LLAMA]
    if name == GPU:
        raise InputError("the random lab does not run on a GPU yet")
    if unknown := sorted(set(only) - set(possible)):
        raise InputError(f"--only takes {', '.join(possible)} for {name}, not {unknown[0]!r}")
    if not 0 <= decoys <= 1:
        raise InputError("--decoys must be from 0 to 1")
    check_start(out)
    program = find_program(name, sglang if name == SGLANG else vllm)
    program = fetch_llama_server() if name == LLAMA else program
    scored, skipped = [], []
    with ExitStack() as stack:
        cases = RandomCases(Bench(stack, name, program), name, program, decoys)
        for seed in numbers:
            directory = out / f"{name}-{seed}"
            try:
                if cases.run(seed, sorted(set(only)) or possible, directory):
                    scored.append(grade_case(directory))
                    progress(scored[-1])
            except (ServerError, InputError, OSError) as error:
                skipped.append(f"{directory.name}: {str(error).splitlines()[-1][:_REASON_LENGTH]}")
                shutil.rmtree(directory, ignore_errors=True)
            except (KeyboardInterrupt, Interrupted):
                skipped.append(f"{directory.name} and those after it: interrupted")
                break
    return build_scorecard(scored, skipped)
