"""A new cause over a state that exists takes one file."""

import json
import subprocess
import sys

from support import unpack

NEW_CAUSE = '''"""The server's own threads take the engine's CPU."""
from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.timeline.state import State

def detect(seen: LiveEvidence) -> Candidate:
    return Candidate("It waited.", "Give it a CPU.", "it hardly waited")

CAUSE = Cause("own-cpu", __doc__, Source.HOST, "nothing", (detect,), (State.OWN_THREADS,))
'''
REPORT = """
import sys, stallscope.causes
stallscope.causes.__path__.append(sys.argv.pop(1))
from stallscope.cli.main import main
main()
"""


def test_it_is_found_ranked_priced_and_explained_in_every_mode(tmp_path):
    (tmp_path / "own_cpu.py").write_text(NEW_CAUSE)
    runs = unpack("engines", tmp_path)

    def report(name, *options):
        command = [sys.executable, "-c", REPORT, tmp_path, "report", runs / name, "--no-html"]
        return subprocess.run(
            [*command, *options], capture_output=True, text=True, check=True
        ).stdout

    for name in "cpu-two-engines-paused", "cpu-two-engines-watched":
        result = json.loads(report(name, "--json"))
        (found,) = (one for one in result["findings"] if one["cause"] == "own-cpu")
        in_budget_s = sum(b["seconds"] for b in result["budget"] if b["state"] == "own-threads")
        assert abs(found["lost_seconds"] / in_budget_s - 1) < 0.01
        assert found["predicted_speedup"] > 1.1 and found["gain_source"] == "modelled"
        assert not any("held by the server's threads" in text for text in result["warnings"])
    assert "The server's own threads take the engine's CPU." in " ".join(
        report(name, "--verbose").split()
    )
