"""`lab run` and `lab score`."""

import re
import shutil
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

from stallscope.errors import InputError, Interrupted, ServerError
from stallscope.lab.cases.catalogue import KINDS, PAIR, Case, draw_case, kind_rotation
from stallscope.lab.cases.setup import ENGINES, GPU, LLAMA, SGLANG, EngineName
from stallscope.lab.gpu_servers import check_models
from stallscope.lab.scoring.card import Scorecard, ScoredCase, build_scorecard
from stallscope.lab.scoring.grading import grade_case
from stallscope.lab.scoring.testbed import NEEDS, Testbed
from stallscope.lab.scoring.trial import run_case
from stallscope.lab.scoring.truth import TRUTH_FILE
from stallscope.run.writer import check_unused

_MAX_SEEDS = 10_000


def choose_cases(engine: str, seeds: str | None, only: Collection[str]) -> list[Case]:
    """Without `seeds`, one case of each kind."""
    name = engine_named(engine)
    known = sorted({PAIR, *(kind.name for kind in KINDS if name in kind.engines)})
    if unknown := sorted(set(only) - set(known)):
        raise InputError(f"{name} has no kind {unknown[0]!r}; there are {', '.join(known)}")
    numbers = parse_seeds(seeds) if seeds else range(len(kind_rotation(name)))
    cases = [draw_case(name, seed) for seed in numbers]
    if not (chosen := [case for case in cases if not only or case.name in only]):
        raise InputError("none of those seeds draws such a case")
    return chosen


def run_lab(
    cases: Sequence[Case],
    out: Path,
    *,
    vllm: Path | None = None,
    sglang: Path | None = None,
    models: Path | None = None,
    vllm_doctor: Path | None = None,
    progress: Callable[[ScoredCase], None] = lambda case: None,
) -> Scorecard:
    """An interrupt ends it early, with the card of the cases that were done."""
    check_start(out)
    engine = cases[0].engine
    program = find_program(engine, sglang if engine == SGLANG else vllm)
    models = check_models(models) if engine == GPU else None
    _check_doctor(vllm_doctor)
    scored, skipped = [], []
    with ExitStack() as stack:
        testbed = Testbed(stack, program)
        if models:
            setups = (s for case in cases for s in (case.variants.faulty, case.variants.fixed))
            testbed.start_on_gpu(dict.fromkeys(setup.server for setup in setups), models)
        for case in cases:
            name = f"{case.engine}-{case.seed}"
            if lacking := [need for kind in case.kinds for need in kind.needs if not NEEDS[need]()]:
                skipped.append(f"{name} ({case.name}) needs {lacking[0]}")
                continue
            try:
                run_case(testbed, case, out / name)
                scored.append(grade_case(out / name, vllm_doctor))
                progress(scored[-1])
            except (ServerError, InputError, OSError) as error:
                skipped.append(f"{name} ({case.name}) failed: {error}")
            except (KeyboardInterrupt, Interrupted):
                skipped.append(f"{name} and those after it: interrupted")
                break
    return build_scorecard(scored, skipped)


def score_stored(directories: Sequence[Path], vllm_doctor: Path | None = None) -> Scorecard:
    """Each directory is one case, or holds several."""
    _check_doctor(vllm_doctor)
    found: dict[Path, None] = {}
    for directory in directories:
        files = [*directory.glob(TRUTH_FILE), *sorted(directory.glob(f"*/{TRUTH_FILE}"))]
        if not files:
            raise InputError(f"{directory} holds no case of `stallscope lab run`")
        found |= dict.fromkeys(file.parent.resolve() for file in files)
    return build_scorecard([grade_case(directory, vllm_doctor) for directory in found])


def engine_named(engine: str) -> EngineName:
    names: dict[str, EngineName] = {name: name for name in ENGINES}
    if (name := names.get(engine.strip().lower())) is None:
        raise InputError(f"--engine must be one of {', '.join(ENGINES)}, not {engine!r}")
    return name


def check_start(out: Path) -> None:
    if sys.platform != "linux":
        raise InputError("the lab needs Linux")
    check_unused(out)


def find_program(engine: EngineName, given: Path | None) -> Path:
    title, name = ("SGLang", "sglang") if engine == SGLANG else ("vLLM", "vllm")
    program = given or Path(name if engine == GPU else f".venv-{name}/bin/{name}")
    if engine != LLAMA and not shutil.which(program):
        built = "" if engine == GPU else f", or run `make .venv-{name}/.installed`"
        raise InputError(f"there is no {title} at {program}; name it with --{name}{built}")
    return program


def _check_doctor(vllm_doctor: Path | None) -> None:
    if vllm_doctor and not shutil.which(vllm_doctor.absolute()):
        raise InputError(f"there is no program at {vllm_doctor}")


def parse_seeds(text: str) -> list[int]:
    seeds: dict[int, None] = {}
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)):
            raise InputError(f"--seeds must be like 7 or 0-99,200, not {text!r:.40}")
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
        if not 0 < len(numbers) <= _MAX_SEEDS - len(seeds):
            raise InputError(f"--seeds must rise, and name {_MAX_SEEDS:,} at most")
        seeds |= dict.fromkeys(numbers)
    return list(seeds)
