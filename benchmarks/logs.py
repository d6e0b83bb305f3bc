"""What `explain` finds in the servers' logs alone, for each case of `stallscope lab random`.

    python benchmarks/logs.py LAB_DIR...

Whether a log shows the cause is for the reader to judge, so each case is listed with its culprit.
"""

import json
import sys
import tempfile
from pathlib import Path

from stallscope import InputError, explain
from stallscope.lab.scoring.truth import LOG_FILE, TRUTH_FILE


def answer(log):
    with tempfile.TemporaryDirectory() as out:
        try:
            result = explain(log, out=out, html=False)
        except InputError:
            return "refused"
    found = (f"{one.cause} {one.predicted_speedup:.1f}x" for one in result.findings)
    return ", ".join(found) or result.assessment


if __name__ == "__main__":
    for log in sorted(log for lab in sys.argv[1:] for log in Path(lab).glob(f"*/{LOG_FILE}")):
        truth = json.loads(log.with_name(TRUTH_FILE).read_text())
        case = f"{truth['measured_speedup']:.1f}x {' '.join(truth['culprits']) or 'decoy'}"
        print(log.parent.name, case, answer(log), truth["how"], sep=" | ")
