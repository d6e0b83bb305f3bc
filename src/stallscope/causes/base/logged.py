"""Words the losses that a log shows in its steps, for the cause that each was booked to."""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.evidence import LogEvidence
from stallscope.timeline.logged.speed import Basis, Slowness
from stallscope.timeline.sources.logs import LogTimeline
from stallscope.timeline.state import State
from stallscope.units import duration, size

BEHIND_SLOW_STEPS = "the queue is behind slow steps; look again once those are fixed"


def slowed(
    seen: LogEvidence, state: State, fact: str, advice: str, culprit: str | None = None
) -> Candidate:
    """`fact` is the sentence about the setting, which is no finding without a loss."""
    timeline, found = seen.timeline, seen.timeline.slowness
    if found and found.state is state:
        evidence = " ".join(filter(None, (say_slowness(timeline, found), fact, _queue(timeline))))
        return Candidate(evidence, advice, culprit=culprit, assumed=found.assumed)
    if timeline.pace and timeline.pace.is_normal:
        return Candidate(ruled_out_reason="a token takes what it should on this device")
    return Candidate(warning=fact and f"{fact} The log does not show that this costs time.")


def is_slowed(timeline: LogTimeline) -> bool:
    """Enough for a queue to be its symptom."""
    return bool(timeline.slowness and timeline.share(timeline.slowness.state) >= 0.1)


def say_slowness(timeline: LogTimeline, found: Slowness) -> str:
    batch = f" in a batch of {found.batch:,.0f}" if found.batch >= 2 else ""
    took = f"A token takes {duration(found.token_s)}{batch}"
    usual, times = duration(found.token_s / found.times), f"{found.times:.1f} times"
    if found.basis is Basis.PEERS:
        return f"{took}, {times} as long as on the other replicas for the same work."
    if found.basis is Basis.ITSELF:
        return (
            f"For a part of the log, a{took[1:]}, where at other times the same work took {usual}."
        )
    if found.basis is Basis.PREFILL:
        return (
            f"Prefill takes {duration(found.token_s)} for each token of a prompt, where this "
            f"server's decode steps suggest {usual} at most."
        )
    if found.basis is Basis.THREADS:
        turns = duration(found.token_s * (1 - 1 / found.times))
        return f"{took}, of which threads that take turns on a CPU likely cost {turns} or more."
    if found.basis is Basis.LAYERS:
        mean = duration(timeline.work.running_s.mean() / timeline.work.weight)
        opening = took if found.token_s else f"A request takes {mean} on average"
        return f"{opening}, by the memories' bandwidths {times} as long as on the GPU alone."
    expected, own = timeline.expected, timeline.deployment
    if not (expected and expected.bytes_per_s and own.weight_bytes):
        return f"{took}, {times} as long as the slowest GPU takes to read all its memory."
    slowest = "a slow CPU" if own.platform == "cpu" else "a slow GPU"
    return (
        f"{took}. With {'at most ' * own.weights_estimated}{size(own.weight_bytes)} of weights to "
        f"read, it should take {usual} at most on {expected.device or f'even {slowest}'} "
        f"({expected.bytes_per_s / 1e9:,.0f} GB/s)."
    )


def _queue(timeline: LogTimeline) -> str:
    queued = sum(line.seconds for line in timeline.budget if line.phase == "queue")
    return "Requests also queue behind those steps." * (queued >= 0.1 * timeline.total_s)
