"""For a setting with a range, the few values that are worth a restart."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stallscope.causes.base.cause import Proposal
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.engines.knobs import NumericKnob, Settings
from stallscope.run.experiment import Change
from stallscope.signals.series import Level
from stallscope.whatif.scenario import Scenario

# A smaller value that comes this near to the best is as good, and takes less memory.
AS_GOOD = 1.03


def propose(
    knob: NumericKnob,
    values: Sequence[tuple[int, float]],
    settings: Settings,
    metric: str = "e2e_ms",
) -> Proposal:
    """Each value comes with its speedup."""
    changes: list[Change] = []
    for value, _ in values:
        if (change := knob(value, settings)) and change not in changes:
            changes.append(change)
    return Proposal(tuple(changes), max((gain for _, gain in values), default=1.0), metric)


def thread_counts(cpus: int) -> list[int]:
    """Half of the CPUs may be siblings of the others, or be needed by the client."""
    return sorted({cpus, max(cpus // 2, 1)}, reverse=True)


def most_in_flight(seen: LoadEvidence) -> int:
    requests = seen.timeline.requests
    ours = Level.of_intervals(requests.sent_s, requests.last_s).at(requests.sent_s).max()
    theirs = seen.timeline.traffic.occupancy.others_at(seen.timeline.edges[:-1])
    return int(ours * requests.choices.max() + np.max(theirs, initial=0))


def doubling(above: int, most: int) -> list[int]:
    return [count for count in (*(2**n for n in range(most.bit_length())), most) if count > above]


def best_slot_count(seen: LoadEvidence, scenario: Scenario, counts: list[int]) -> int:
    """The least that meets the SLO as well as any, and among those is about as fast as any."""
    slo = seen.run.manifest.workload.slo
    played = {n: seen.replay.replayed(replace(scenario, slots=n)) for n in counts}
    wanted = min(max(one.within_slo for one in played.values()), slo.share if slo else 1)
    allowed = {n: one for n, one in played.items() if one.within_slo >= wanted}
    least_s = min(one.e2e_s for one in allowed.values())
    return min(n for n, one in allowed.items() if one.e2e_s <= AS_GOOD * least_s)
