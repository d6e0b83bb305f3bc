"""Injects faults into vLLM on a GPU, diagnoses them blind, and checks each predicted gain.

    python benchmarks/accuracy.py OUT_DIR --models DIR [--repeats N] [--only TEXT]

The measured gain of a case is its mean request time over that of two runs without the fault,
one just before it and one just after, which cancels most of a drift in the machine's speed.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import msgspec
from gpu_cases import vllm_gpu_cases

from stallscope import diagnose


class Score(msgspec.Struct):
    name: str
    run: str
    cause: str | None
    found: list[str]
    budget_error: float
    unexplained_share: float
    replay_error: float
    predicted: tuple[float, float, float] | None
    measured_speedup: float | None


def score(case, directory):
    def control(name):
        server, load = case.fixed or case.server, case.fixed_load or case.load
        return diagnose(server.url, load, out=directory / name, html=False)

    def mean_ms(diagnosis):
        return diagnosis.stages[0].e2e_ms.mean

    controls = [control("before")] if case.cause and not case.cold else []
    with case.fault():
        out = directory / "run"
        result = diagnose(case.server.url, case.load, out=out, html=False, **case.options)
    controls += [control("after")] if case.cause else []
    total_s = mean_ms(result) * result.stages[0].requests.ok / 1000
    best = result.findings[0] if result.findings else None
    return Score(
        name=case.name,
        run=directory.name,
        cause=case.cause,
        found=[finding.cause for finding in result.findings],
        budget_error=abs(sum(line.seconds for line in result.budget) / total_s - 1),
        unexplained_share=result.unexplained_share,
        replay_error=result.replay_error,
        predicted=best
        and (best.predicted_speedup_low, best.predicted_speedup, best.predicted_speedup_high),
        measured_speedup=mean_ms(result) / statistics.mean(map(mean_ms, controls))
        if controls
        else None,
    )


def table_row(scores):
    first = scores[0]
    right = sum(s.found[:1] == ([s.cause] if s.cause else []) for s in scores)
    gains = [s for s in scores if s.predicted and s.measured_speedup]
    cells = [
        first.name,
        first.cause or "none",
        f"{right}/{len(scores)}",
        ", ".join(f"{s.predicted[1]:.2f}" for s in gains),
        ", ".join(f"{s.measured_speedup:.2f}" for s in gains),
        ", ".join(f"{s.predicted[1] / s.measured_speedup - 1:+.0%}" for s in gains),
        f"{max(s.unexplained_share for s in scores):.0%}",
        f"{max(s.replay_error for s in scores):.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", default="", help="run the cases with this in their name")
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--no-probe", action="store_true", help="start vLLM without the probe")
    options = parser.parse_args()
    scores = []
    print("| Case | Cause | Right | Predicted | Measured | Error | Unexplained | Replay error |")
    print("|---" * 8 + "|")
    with ExitStack() as stack:
        for case in vllm_gpu_cases(stack, options):
            if options.only in case.name:
                repeats = [
                    score(case, options.out / f"{case.name}-{n}") for n in range(options.repeats)
                ]
                print(table_row(repeats), flush=True)
                scores += repeats
                (options.out / "scores.json").write_bytes(msgspec.json.encode(scores))
    gains = [s for s in scores if s.predicted and s.measured_speedup]
    covered = sum(s.predicted[0] <= s.measured_speedup <= s.predicted[2] for s in gains)
    print(f"\nThe interval held the measured gain in {covered} of {len(gains)} runs.")
    print(f"The budget was at most {max(s.budget_error for s in scores):.2%} off the total time.")


if __name__ == "__main__":
    main()
