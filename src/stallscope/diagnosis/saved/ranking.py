"""The findings of saved pages: each engine is judged on its own, and weighed by its time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stallscope.diagnosis.findings import RuledOut
from stallscope.diagnosis.rank import NOTICEABLE_SHARE
from stallscope.diagnosis.results import Finding
from stallscope.diagnosis.saved import caveats, suspects
from stallscope.diagnosis.saved.suspects import speedup_without
from stallscope.engines.engine import Signal
from stallscope.timeline.budget import Phase
from stallscope.timeline.sources.counters import Inquiry

_CAUSES = (suspects.kv_preemption, suspects.prefill_interference, suspects.queueing)
# A queue that is not this many times as long as the engine's stalls may be their symptom.
_BEYOND_STALLS = 2
_SPEEDUPS = ("predicted_speedup", "predicted_speedup_low", "predicted_speedup_high")


@dataclass(frozen=True)
class Ranking:
    """`causes` has those of each inquiry, in their order."""

    findings: tuple[Finding, ...]
    ruled_out: tuple[RuledOut, ...]
    undecided: tuple[str, ...]
    joint_speedup: float
    causes: tuple[tuple[str, ...], ...]


def rank(inquiries: Sequence[Inquiry]) -> Ranking:
    found: dict[str, list[tuple[Inquiry, Finding]]] = defaultdict(list)
    alibis: dict[str, list[tuple[float, RuledOut]]] = defaultdict(list)
    undecided, causes = [], []
    for inquiry in inquiries:
        own = []
        for suspect in filter(None, (cause(inquiry) for cause in _CAUSES)):
            if suspect.lost_share < NOTICEABLE_SHARE:
                if alibi := _alibi(inquiry, suspect):
                    alibis[alibi.cause].append((suspect.lost_share, alibi))
            elif doubt := _doubt(inquiry, suspect):
                undecided.append(doubt)
            else:
                found[suspect.cause].append((inquiry, suspect))
                own.append(suspect.cause)
        causes.append(tuple(own))
    joined = [_joined(each, inquiries) for each in found.values()]
    # An engine that had next to no requests says little of the server.
    findings = [f for f in joined if f.lost_share * len(inquiries) >= NOTICEABLE_SHARE]
    findings.sort(key=lambda finding: -finding.predicted_speedup)
    savings = [1 - 1 / finding.predicted_speedup for finding in findings]
    joint_speedup = speedup_without(1, sum(savings))
    return Ranking(
        findings=tuple(
            replace(finding, speedup_after_other_fixes=1 + saving * joint_speedup)
            for finding, saving in zip(findings, savings, strict=True)
        ),
        ruled_out=tuple(
            max(each, key=lambda pair: pair[0])[1]
            for each in alibis.values()
            if len(each) == len(inquiries)
        ),
        undecided=tuple(undecided),
        joint_speedup=joint_speedup,
        causes=tuple(causes),
    )


def _doubt(inquiry: Inquiry, found: Finding) -> str | None:
    if found.cause != "queueing" or inquiry.queue_s >= _BEYOND_STALLS * inquiry.stalled_s:
        return None
    return (
        f"queueing: the queue took {found.lost_share:.0%} of request time{caveats.on(inquiry)}, "
        "but may be a symptom of the long gaps between tokens; look again once those are gone"
    )


def _alibi(inquiry: Inquiry, found: Finding) -> RuledOut | None:
    share = inquiry.phases.get(Phase.QUEUE, 0) / inquiry.total_s
    if not inquiry.split.queue_is_timed or share >= NOTICEABLE_SHARE:
        return None
    # A request that still waits is in no histogram yet.
    if found.cause == "queueing" and not caveats.shows_a_queue(inquiry.window):
        return RuledOut(found.cause, f"the queue took {share:.0%} of request time")
    if found.cause == "kv-preemption" and not inquiry.window.gained(Signal.PREEMPTIONS):
        return RuledOut(found.cause, "no request was preempted")
    return None


def _joined(found: list[tuple[Inquiry, Finding]], every: Sequence[Inquiry]) -> Finding:
    """For all the server's requests, in the words of the engine on which it costs most."""
    worst, finding = max(found, key=lambda pair: pair[1].lost_seconds)
    if worst.engine is None:
        return finding
    total_s = sum(inquiry.total_s for inquiry in every)
    lost_s = sum(own.lost_seconds for _, own in found)
    speedups = {
        name: speedup_without(
            total_s, sum(i.total_s * (1 - 1 / getattr(f, name)) for i, f in found)
        )
        for name in _SPEEDUPS
    }
    ttft_saved_s = sum(_first_token_s(i) * (1 - 1 / f.predicted_ttft_speedup) for i, f in found)
    others = f" It shows on {len(found)} of the {len(every)} engines that finished requests."
    return replace(
        finding,
        lost_share=lost_s / total_s,
        lost_seconds=lost_s,
        evidence=f"On {worst.engine}: {finding.evidence}{others * (len(every) > 1)}",
        predicted_ttft_speedup=speedup_without(sum(map(_first_token_s, every)), ttft_saved_s),
        replica=worst.engine if len(found) == 1 else None,
        **speedups,
    )


def _first_token_s(inquiry: Inquiry) -> float:
    return inquiry.total_s - inquiry.phases[Phase.DECODE]
