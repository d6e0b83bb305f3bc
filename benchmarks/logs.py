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
    for file in sorted(one for lab in sys.argv[1:] for one in Path(lab).glob(f"*/{TRUTH_FILE}")):
        truth, log = json.loads(file.read_text()), file.with_name(LOG_FILE)
        case = f"{truth['measured_speedup']:.1f}x {' '.join(truth['culprits']) or 'decoy'}"
        print(log.parent.name, case, answer(log), truth["how"], sep=" | ")
