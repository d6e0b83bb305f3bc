"""`lab random`."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from stallscope.errors import InputError, Interrupted, ServerError
from stallscope.lab.cases.setup import GPU, LLAMA, SGLANG, EngineName
from stallscope.lab.downloads import fetch_llama_server
from stallscope.lab.gpu_servers import check_models
from stallscope.lab.processes import other_cpus
from stallscope.lab.random.bench import Bench
from stallscope.lab.random.cases import FUNCTION, SOURCES, Draw, RandomCases
from stallscope.lab.random.servers import Servers, Start
from stallscope.lab.scoring.api import check_start, engine_named, find_program, parse_seeds
from stallscope.lab.scoring.card import Scorecard, ScoredCase, build_scorecard
from stallscope.lab.scoring.grading import grade_case
from stallscope.launch.cleanup import temporary_folder

_REASON_LENGTH = 160
# So many servers fit on 80 GB, one of them with the large model.
_MOST_ON_GPU = 14


def run_random_lab(
    engine: str,
    seeds: str,
    out: Path,
    *,
    only: Sequence[str] = (),
    decoys: float = 0.25,
    vllm: Path | None = None,
    sglang: Path | None = None,
    models: Path | None = None,
    progress: Callable[[ScoredCase], None] = lambda case: None,
) -> Scorecard:
    """Each seed is a draw. Most do nothing, and a share of those are diagnosed as `decoys`."""
    name, numbers = engine_named(engine), parse_seeds(seeds)
    possible = [source for source in SOURCES if source != FUNCTION or name != LLAMA]
    if unknown := sorted(set(only) - set(possible)):
        raise InputError(f"--only takes {', '.join(possible)} for {name}, not {unknown[0]!r}")
    if not 0 <= decoys <= 1:
        raise InputError("--decoys must be from 0 to 1")
    check_start(out)
    program = find_program(name, sglang if name == SGLANG else vllm)
    program = fetch_llama_server() if name == LLAMA else program
    models = check_models(models) if name == GPU else None
    scored, skipped = [], []
    with temporary_folder() as scratch, closing(Servers(name, program, models)) as servers:
        cases = RandomCases(servers, Bench(Path(scratch), name == GPU), name, program, decoys)
        draws = [cases.draw(seed, sorted(set(only)) or possible) for seed in numbers]
        try:
            for draw in _with_servers(draws, servers, name):
                directory = out / f"{name}-{draw.seed}"
                try:
                    if cases.run(draw, directory):
                        scored.append(grade_case(directory))
                        progress(scored[-1])
                except (ServerError, InputError, OSError) as error:
                    skipped.append(f"{directory.name}: {_reason(error)}")
                    shutil.rmtree(directory, ignore_errors=True)
        except (KeyboardInterrupt, Interrupted):
            skipped.append("the remaining seeds: interrupted")
    return build_scorecard(scored, skipped)


def _with_servers(draws: Sequence[Draw], servers: Servers, engine: EngineName) -> Iterator[Draw]:
    """On a GPU they start in waves, each on a CPU of its own. Others start when they are needed."""
    if engine != GPU:
        # Without the plain server, no draw can be measured.
        with servers.running(draws[0].starts[0]):
            pass
        yield from draws
        return
    most, wave, starts = min(len(other_cpus()), _MOST_ON_GPU), list[Draw](), set[Start]()
    for draw, following in pairwise((*draws, None)):
        assert draw
        wave, starts = [*wave, draw], starts.union(draw.starts)
        if not following or len(starts.union(following.starts)) > most:
            with servers.together(sorted(starts)):
                yield from wave
            wave, starts = [], {one for one in starts if one.is_plain}


def _reason(error: Exception) -> str:
    """The last line that names an error, since a server's log may go on after that."""
    lines = str(error).splitlines()
    named = [line for line in lines if re.search(r"(?i)error[:,]", line)]
    return (named or lines)[-1].strip()[:_REASON_LENGTH]
