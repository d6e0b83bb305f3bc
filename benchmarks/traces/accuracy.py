"""Scores `trace` on what `python -m benchmarks.traces.programs` recorded.

    python benchmarks/traces/accuracy.py RECORDED_DIR... [--pack ARCHIVE]

Each trace is diagnosed alone. `--pack` keeps the runs of one directory as a fixture for the tests.
"""

import argparse
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from stallscope import trace

CAUSES = {
    "blocking_copy": "host-sync",
    "early_receive": "pipeline-bubble",
    "small_kernels": "small-kernels",
    "pinned_reads": "transfer-bound",
    "late_rank": "rank-straggler",
    "starving_loader": "input-stall",
    "eager_launches": "launch-bound",
    "tiny_graph": "launch-bound",
    "read_back": "host-sync",
    "copied_weights": "transfer-bound",
    "large_messages": "slow-link",
    "poor_tiles": "slow-kernel",
}


def score(recorded, runs):
    truth = {}
    for name, cause in CAUSES.items():
        if not (timed := recorded / name / "step_ms.json").exists():
            continue
        step_ms = json.loads(timed.read_text())
        faulty, fixed = (
            trace(recorded / name / variant, out=runs / name / variant, html=False)
            for variant in ("faulty", "fixed")
        )
        truth[name] = {"cause": cause, "step_ms": step_ms}
        measured, left = step_ms["faulty"] / step_ms["fixed"], [f.cause for f in fixed.findings]
        first = "no finding"
        for best in faulty.findings[:1]:
            error = best.predicted_speedup / measured - 1
            first = f"{best.cause} {best.predicted_speedup:.2f} ({error:+.0%})"
        print(f"| {name} | {cause} {measured:.2f} | {first} | {', '.join(left) or 'none'} |")
    (runs / "truth.json").write_text(json.dumps(truth, indent=1))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recorded", type=Path, nargs="+")
    parser.add_argument("--pack", type=Path)
    options = parser.parse_args()
    print("| Program | Measured | Found first | In the fixed trace |\n|---|---|---|---|")
    for recorded in options.recorded:
        runs = Path(tempfile.mkdtemp())
        score(recorded, runs)
        if options.pack:
            with tarfile.open(options.pack, "w:xz") as archive:
                archive.add(runs, ".", filter=without_owner)
        shutil.rmtree(runs)


if __name__ == "__main__":
    main()
