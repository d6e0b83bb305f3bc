"""Failed and unfinished requests, and whether those that succeeded still represent a side."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from stallscope.comparison.samples import RunSample, StageSample
from stallscope.signals.failures import FAILING_SHARE

_SIGNIFICANCE, _MOST_COUNTED = 0.05, 10**7
# A healthy server drops a request now and then, so a single one counts only among few.
_STRAY_SHARE = 0.05
# Any run that is cut short leaves some requests open. Past this share, the slow ones are missing.
_UNFINISHED_SHARE = 0.1


class SideFailures(msgspec.Struct, frozen=True, kw_only=True):
    """`unfinished` requests were open, but had not hung, when a run was cut short.

    `failing`: at some load so many failed that the others say nothing of the side's speed.
    """

    sent: int
    failed: int
    unfinished: int
    kinds: dict[str, int]
    server_gone: bool
    failing: bool

    @property
    def share(self) -> float:
        return self.failed / max(self.sent, 1)

    @property
    def any(self) -> bool:
        return bool(self.failed or self.unfinished or self.server_gone)

    @property
    def only_survivors(self) -> bool:
        return self.failing or self.unfinished > _UNFINISHED_SHARE * self.sent


def failures_at(load: Sequence[StageSample]) -> SideFailures:
    """Of one load, or of several taken as one."""
    failed, unfinished = sum(s.failed for s in load), sum(s.unfinished for s in load)
    sent, gone = failed + unfinished + sum(s.ok for s in load), any(s.server_gone for s in load)
    min_share = FAILING_SHARE if failed > 1 else _STRAY_SHARE
    return SideFailures(
        sent=sent,
        failed=failed,
        unfinished=unfinished,
        kinds=dict(sum((Counter(s.failure_kinds) for s in load), Counter[str]()).most_common()),
        server_gone=gone,
        failing=gone or failed >= max(min_share * sent, 1),
    )


def failures_in(*workloads: Iterable[RunSample]) -> SideFailures:
    """Of a side's runs, for each workload. Its good loads do not dilute one that fails."""
    loads: dict[object, list[StageSample]] = {}
    for number, runs in enumerate(workloads):
        for sample in (sample for run in runs for sample in run.stages):
            loads.setdefault((number, sample.level), []).append(sample)
    whole = failures_at([sample for load in loads.values() for sample in load])
    failing = any(failures_at(load).failing for load in loads.values())
    return msgspec.structs.replace(whole, failing=failing)


def fails_more(one: SideFailures, than: SideFailures) -> bool:
    """By Fisher's exact test."""
    if one.server_gone != than.server_gone:
        return one.server_gone
    if one.share <= than.share or not than.sent:
        return False
    from scipy.stats import fisher_exact

    table = np.array([[side.failed, side.sent - side.failed] for side in (than, one)], float)
    # A file can state any count, and the test takes time in proportion.
    table = table // (1 + (than.sent + one.sent) // _MOST_COUNTED)
    return one.failed == one.sent or bool(
        fisher_exact(table, alternative="less").pvalue < _SIGNIFICANCE
    )


def waiting_factor(load: Sequence[StageSample]) -> float:
    """How much longer the mean request is with the time spent on those that failed."""
    served_s = sum(s.ok * s.served.e2e_ms.mean() / 1000 for s in load if len(s.served))
    return 1 + float(sum(s.failed_s for s in load) / served_s) if served_s else 1.0
