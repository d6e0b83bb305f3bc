"""Every idle gap of a device as it was traced, with its reason."""

from collections import defaultdict

import numpy as np

from stallscope.signals.series import Floats, Ints, Total
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.lines import Gap, Idle
from stallscope.timeline.trace.names import LabelledEnum
from stallscope.timeline.trace.sites import call_site_at
from stallscope.timeline.trace.streams import LONGEST_LATENCY_S

_LONGEST = 10
_OWN_GAP_S = 5e-6


class Reason(LabelledEnum):
    KERNEL_GAPS = 0
    LAUNCHING = 1
    HOST_WORK = 2
    HOST_SYNC = 3
    INPUT = 4
    OTHER_RANK = 5
    NO_REQUEST = 6
    PROFILER = 7
    UNEXPLAINED = 8


def explain_gaps(ranks: list[Rank]) -> tuple[tuple[Idle, ...], tuple[Gap, ...]]:
    seconds, counts = np.zeros(len(Reason)), np.zeros(len(Reason), int)
    longest = []
    for rank in ranks:
        operations = rank.process.operations
        ending, start_s = _gaps(rank)
        length_s = operations.start_s[ending] - start_s
        # Nearly all gaps are the device's own step from one kernel to the next.
        own = (length_s <= rank.streams.delay_s[ending] + 1e-9) & (length_s <= _OWN_GAP_S)
        seconds[Reason.KERNEL_GAPS] += length_s[own].sum()
        counts[Reason.KERNEL_GAPS] += own.sum()
        ending, start_s, length_s = ending[~own], start_s[~own], length_s[~own]
        most_s, reason = np.zeros(len(ending)), np.zeros(len(ending), np.int8)
        for candidate, part_s in _split(rank, ending, start_s).items():
            seconds[candidate] += part_s.sum()
            reason[part_s > most_s], most_s = candidate, np.maximum(most_s, part_s)
        counts += np.bincount(reason, minlength=len(Reason))
        for i in np.argsort(-length_s)[:_LONGEST]:
            times_s = float(start_s[i]), float(length_s[i])
            site = call_site_at(rank.process, times_s[0] + times_s[1] / 2)
            name = operations.names[operations.name[ending[i]]]
            longest.append(Gap(rank.process.rank, *times_s, Reason(reason[i]).label, site, name))
    idle = [Idle(Reason(r).label, float(seconds[r]), int(counts[r])) for r in np.argsort(-seconds)]
    longest.sort(key=lambda gap: -gap.seconds)
    return tuple(line for line in idle if line.seconds > 0), tuple(longest[:_LONGEST])


def long_gaps(rank: Rank, least_s: float) -> tuple[Floats, Floats, list[str]]:
    """The start and the end of each, and the reason that took most of it."""
    ending, start_s = _gaps(rank)
    end_s = rank.process.operations.start_s[ending]
    long = end_s - start_s >= least_s
    parts_s = _split(rank, ending[long], start_s[long])
    labels = np.array([reason.label for reason in parts_s], object)
    return start_s[long], end_s[long], labels[np.argmax([*parts_s.values()], axis=0)].tolist()


def _gaps(rank: Rank) -> tuple[Ints, Floats]:
    """The operation that ends each gap, and the gap's start."""
    operations = rank.process.operations
    endings, starts_s = [np.zeros(0, int)], [np.zeros(0)]
    for device in np.unique(operations.device):
        order = np.flatnonzero(operations.device == device)
        order = order[np.argsort(operations.start_s[order], kind="stable")]
        busy_until_s = np.maximum.accumulate(operations.end_s[order])[:-1]
        idle = operations.start_s[order[1:]] > busy_until_s
        endings.append(order[1:][idle])
        starts_s.append(busy_until_s[idle])
    return np.concatenate(endings), np.concatenate(starts_s)


def _split(rank: Rank, ending: Ints, start_s: Floats) -> dict[Reason, Floats]:
    """Until the launch came, a gap is the host's. The rest is the device's own delay."""
    host, streams, waits, comm_ops = rank.host, rank.streams, rank.waits, rank.comm_ops
    end_s = rank.process.operations.start_s[ending]
    launched_s = np.maximum(end_s - streams.delay_s[ending], start_s)
    late_s = end_s - launched_s
    held_s = np.minimum(streams.profiler_s[ending], late_s)
    short = late_s - held_s <= LONGEST_LATENCY_S
    parts: dict[Reason, Floats] = defaultdict(lambda: np.zeros(len(ending)))
    parts |= {Reason.PROFILER: held_s, Reason.KERNEL_GAPS: (late_s - held_s) * short}
    parts[Reason.UNEXPLAINED] = (late_s - held_s) * ~short

    chosen = np.flatnonzero(launched_s > start_s)
    span_s = start_s[chosen], launched_s[chosen]

    def host_time_s(amounts_s: Floats) -> Floats:
        return Total(host.time_s, np.cumsum(amounts_s, dtype=float)).between(*span_s)

    working = ~host.loading & ~host.idle
    known_s = {
        Reason.PROFILER: host_time_s(host.profiler_s),
        Reason.INPUT: host_time_s(host.other_s * host.loading),
        Reason.NO_REQUEST: host_time_s(host.other_s * host.idle),
        Reason.LAUNCHING: host_time_s(host.dispatch_s - host.profiler_s),
        Reason.HOST_WORK: host_time_s(host.other_s * working),
    }
    left_s = (np.diff(span_s, axis=0)[0] - sum(known_s.values())).clip(min=0)
    communicating = comm_ops.where(comm_ops.operation < 0).covered()
    known_s[Reason.OTHER_RANK] = np.minimum(left_s, communicating.between(*span_s))
    left_s -= known_s[Reason.OTHER_RANK]
    in_call_s = np.minimum(left_s, waits.covered().between(*span_s))
    known_s[Reason.UNEXPLAINED] = left_s - in_call_s
    # A host that synchronised until the device was idle could have done its work meanwhile.
    drained_s = np.sort(waits.ready_s[waits.blocked & waits.synchronises])
    after_wait = np.diff(np.searchsorted(drained_s, [span_s[0] - 1e-6, span_s[1]]), axis=0)[0] > 0
    known_s[Reason.LAUNCHING] += in_call_s
    known_s[Reason.HOST_SYNC] = (known_s[Reason.LAUNCHING] + known_s[Reason.HOST_WORK]) * after_wait
    for reason in (Reason.LAUNCHING, Reason.HOST_WORK):
        known_s[reason] *= ~after_wait
    for reason, seconds in known_s.items():
        parts[reason][chosen] += seconds
    return parts
