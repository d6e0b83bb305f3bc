"""Time lost before the engine had a request, or after it had made a token."""

import numpy as np

from stallscope.causes.suspect import Case, Suspect
from stallscope.diagnosis.findings import duration
from stallscope.run.tables import ClientTime
from stallscope.signals.series import Floats, place_free_s
from stallscope.timeline.budget import WORK, buffered_s, waiting_on_work_s
from stallscope.timeline.delivery import is_measured
from stallscope.whatif.replay import Fix

_BUSY_CLIENT = 0.8
_NOTABLE_SHARE = 0.01
# A timer and a connection take this long on any client.
_USUAL_WAIT_S = 0.002


def client_saturated(case: Case) -> Suspect:
    requests = case.timeline.requests
    waited_s = (requests.sent_s - requests.scheduled_s)[requests.ok]
    lost_s = (waited_s - _USUAL_WAIT_S).clip(min=0)
    evidence = (
        f"Requests left the load generator {duration(waited_s.mean())} after they were due, and "
        f"{duration(waited_s.max())} at most. The server did not have them meanwhile. "
    )
    # Looked into only if it matters, since every replica would go through the whole load.
    if case.share(lost_s) > _NOTABLE_SHARE and (
        _for_a_place_s(case).sum()
        > (case.load.sent_s - case.load.scheduled_s)[case.load.ok].sum() / 2
    ):
        cap = max(stage.concurrency or 0 for stage in case.run.manifest.workload.stages)
        evidence += f"They waited for one of the {cap} place(s) that --concurrency allows."
        advice = "Raise --concurrency or leave it out, unless your real client has such a limit."
        culprit = f"--concurrency {cap}"
    else:
        ran, elapsed = (case.run.column(ClientTime, n).sum() for n in ("run_ns", "elapsed_ns"))
        busy = ran / max(elapsed, 1)
        evidence += f"It used {busy:.0%} of a core" + (
            "." if busy >= _BUSY_CLIENT else ", so it was itself stopped or short of a CPU."
        )
        advice = "Add --workers." if busy >= _BUSY_CLIENT else "Give stallscope a CPU of its own."
        culprit = "the load generator"

    def share_left(fixes: Fix) -> float:
        replayed = case.predictor.replayed(fixes)
        return replayed.client_wait_s / replayed.e2e_s

    return Suspect(
        "client-saturated",
        Fix.FREE_CLIENT,
        lost_s,
        evidence,
        advice,
        alibi=f"waiting to be sent took {case.share(lost_s):.0%} of request time",
        share_left=share_left,
        culprit=culprit,
    )


def connection_cap(case: Case) -> Suspect | None:
    timeline, admission = case.timeline, case.timeline.admission
    if not admission.cap:
        return None
    lost_s = waiting_on_work_s(timeline, admission.arrived_s, admission.through_s)
    waited_s = (admission.through_s - admission.arrived_s)[timeline.requests.ok]
    slots = f", and runs {admission.slots.count} at a time" if admission.slots else ""
    own = f"; {case.advice.more_connections}" if case.advice.more_connections else ""

    def share_left(fixes: Fix) -> float:
        replayed = case.predictor.replayed(fixes)
        return replayed.slot_wait_s / replayed.e2e_s

    return Suspect(
        "connection-cap",
        Fix.NO_CAP,
        lost_s,
        evidence=f"The engine never had more than {admission.cap} request(s){slots}. The others "
        f"reached it only as one ended, after {duration(waited_s.mean())} on average, so they "
        "waited before it and not in its queue.",
        advice="Raise the limit on connections or workers in what lies before the engine (maxconn "
        f"in HAProxy, max_connections in Envoy or a gateway's HTTP pool{own}).",
        alibi=f"waiting before the engine took {case.share(lost_s):.0%} of request time",
        share_left=share_left,
        culprit=f"a limit of {admission.cap} connection(s)",
    )


def proxy_buffering(case: Case) -> Suspect:
    timeline, requests = case.timeline, case.timeline.requests
    lost_s = buffered_s(timeline, np.sum([timeline.seconds[work] for work in WORK], axis=0))
    held_s = np.zeros(len(requests)) + timeline.buffered_s
    measured = case.inside is not None or is_measured(requests, case.metrics)
    return Suspect(
        "proxy-buffering",
        Fix.NO_BUFFER,
        lost_s,
        evidence=f"Tokens came in heaps. The first was held for {duration(held_s.mean())} after "
        f"the engine made it{'' if measured else ' (estimated: the server gives no timings)'}, "
        "while the client was ready to read. The last token is not delayed.",
        advice="Stop the proxy from compressing or collecting the stream: in nginx, take "
        "text/event-stream out of gzip_types, or set proxy_buffering off. A gateway that checks "
        "whole answers has the same effect.",
        alibi=f"held first tokens took {case.share(lost_s):.0%} of request time"
        if held_s.any()
        else "tokens did not come in heaps",
    )


def _for_a_place_s(case: Case) -> Floats:
    requests = case.load
    waited_s = np.zeros(len(requests))
    for number, stage in enumerate(case.run.manifest.workload.stages):
        ours = requests.stage == number
        free_s = place_free_s(requests.sent_s[ours], requests.last_s[ours], stage.concurrency)
        waited_s[ours] = (free_s - requests.scheduled_s[ours]).clip(min=0)
    return waited_s[requests.ok]
