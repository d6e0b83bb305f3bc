"""Requests left the client later than they were due, so the server did not have them yet. The time
was lost before the server.

The evidence says whether they waited for `--concurrency`, or for a load generator that was busy or
short of a CPU.
"""

from collections.abc import Sequence

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.run.tables import ClientTime
from stallscope.signals.series import Floats, slot_free_s
from stallscope.timeline.state import State
from stallscope.units import counted, duration

_BUSY_CLIENT = 0.8
_NOTABLE_SHARE = 0.01


def detect(seen: LoadEvidence) -> Candidate:
    requests = seen.timeline.requests
    waited_s = (requests.sent_s - requests.scheduled_s)[requests.ok]
    share = seen.timeline.share(State.UNSENT)
    evidence = (
        f"Requests left the load generator {duration(waited_s.mean())} after they were due, and "
        f"{duration(waited_s.max())} at most. The server did not have them meanwhile. "
    )
    # Looked into only if it matters, since every replica would go through the whole load.
    if share > _NOTABLE_SHARE and (
        _for_a_place_s(seen).sum()
        > (seen.load.sent_s - seen.load.scheduled_s)[seen.load.ok].sum() / 2
    ):
        cap = max(stage.concurrency or 0 for stage in seen.run.manifest.workload.stages)
        evidence += f"They waited for the {counted(cap, 'place')} that --concurrency allows."
        advice = "Raise --concurrency or leave it out, unless your real client has such a limit."
        culprit = f"--concurrency {cap}"
    else:
        ran, elapsed = (seen.run.column(ClientTime, n).sum() for n in ("run_ns", "elapsed_ns"))
        busy = ran / max(elapsed, 1)
        evidence += f"It used {busy:.0%} of a core" + (
            "." if busy >= _BUSY_CLIENT else ", so it was itself stopped or short of a CPU."
        )
        advice = "Add --workers." if busy >= _BUSY_CLIENT else "Give stallscope a CPU of its own."
        culprit = "the load generator"

    def share_left(others: Sequence[Candidate]) -> float:
        replayed = seen.without(others)
        return replayed.client_wait_s / replayed.e2e_s

    return Candidate(
        evidence,
        advice,
        ruled_out_reason=f"waiting to be sent took {share:.0%} of request time",
        share_left=share_left,
        culprit=culprit,
    )


def _for_a_place_s(seen: LoadEvidence) -> Floats:
    requests = seen.load
    waited_s = np.zeros(len(requests))
    for number, stage in enumerate(seen.run.manifest.workload.stages):
        ours = requests.stage == number
        free_s = slot_free_s(requests.sent_s[ours], requests.last_s[ours], stage.concurrency)
        waited_s[ours] = (free_s - requests.scheduled_s[ours]).clip(min=0)
    return waited_s[requests.ok]


CAUSE = Cause(
    "client-saturated",
    __doc__,
    Source.LOAD,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect,),
    states=(State.UNSENT,),
)
