"""Replays each suspect alone and with the others, and keeps those that cost a noticeable share."""

from dataclasses import dataclass
from itertools import combinations

from stallscope.causes.trace import device, host, launches, ranks
from stallscope.causes.trace.suspect import Suspect
from stallscope.diagnosis.findings import RuledOut
from stallscope.diagnosis.trace.results import TraceFinding, WhatIf
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import Study
from stallscope.whatif.graph.replay import Change

# Where two fixes would recover the same time, the earlier cause has it: it is the more particular.
_CAUSES = (
    ranks.rank_straggler,
    ranks.pipeline_bubble,
    host.input_stall,
    device.transfer_bound,
    ranks.slow_link,
    host.host_sync,
    launches.launch_bound,
    device.slow_kernel,
    device.small_kernels,
)
_WORTH_SHOWING = 1.02
_CLEARLY = 1.15
# Beyond this factor, a pair is more than its parts.
_DIFFERENT = 1.05
_PAIRS_SHOWN = 3
_FASTER = "kernels-2x"


@dataclass(frozen=True)
class Ranking:
    findings: tuple[TraceFinding, ...]
    ruled_out: tuple[RuledOut, ...]
    what_ifs: tuple[WhatIf, ...]
    fixed: Change
    joint_speedup: float


class _Gains:
    def __init__(self, study: Study, fixes: dict[str, Change]) -> None:
        self._study, self.fixes = study, {name: fix for name, fix in fixes.items() if fix}
        self._known: dict[frozenset[str], float] = {}

    def change(self, *names: str) -> Change:
        return sum((self.fixes[name] for name in self.fixes if name in names), Change())

    def speedup(self, *names: str) -> float:
        if (key := frozenset(names).intersection(self.fixes)) not in self._known:
            self._known[key] = self._study.speedup(self.change(*key))
        return self._known[key]

    def share(self, name: str, *after: str) -> float:
        """Of the time as it is, what this fix takes out once those are made."""
        return max(1 / self.speedup(*after) - 1 / self.speedup(name, *after), 0.0)


def rank_causes(study: Study) -> Ranking:
    suspects = _suspects(study)
    faster = study.everywhere(
        lambda rank: changes.faster(rank, rank.process.operations.is_kernel, 2)
    )
    gains = _Gains(study, {s.fix: s.change for s in suspects} | {_FASTER: faster})
    kept: list[Suspect] = []
    for suspect in suspects:
        if suspect.evidence and _is_finding(suspect, kept, suspects, gains):
            kept.append(suspect)
    fixes = [suspect.fix for suspect in kept]
    ruled_out = [RuledOut(s.cause, _alibi(s, gains)) for s in suspects if s.fix not in fixes]
    return Ranking(
        _best_first([_finding(suspect, kept, gains) for suspect in kept]),
        tuple(ruled_out),
        _what_ifs(gains, fixes),
        gains.change(*fixes),
        gains.speedup(*fixes),
    )


def _suspects(study: Study) -> list[Suspect]:
    ordered: list[Suspect] = []
    for suspect in filter(None, (cause(study) for cause in _CAUSES)):
        symptoms = [place for place, other in enumerate(ordered) if other.cause == suspect.explains]
        ordered.insert(min(symptoms, default=len(ordered)), suspect)
    return ordered


def _is_finding(suspect: Suspect, kept: list[Suspect], every: list[Suspect], gains: _Gains) -> bool:
    fix, before = suspect.fix, [earlier.fix for earlier in kept]
    share = gains.share(fix, *before)
    for locked in every:
        unlocked = locked.cause == suspect.unlocks
        if unlocked and gains.share(locked.fix, *before) >= locked.least_share:
            return True
    if suspect.cause == "pipeline-bubble":
        # Slow kernels hide it, and it hides what faster ones would gain.
        share = max(share, gains.share(fix, _FASTER, *before) * gains.speedup(_FASTER, *before))
    if suspect.cause == "small-kernels" and "graph" in before:
        # Fewer kernels are another way to fewer launches.
        share = max(share, gains.share(fix) / 2)
    return share >= suspect.least_share


def _best_first(findings: list[TraceFinding]) -> tuple[TraceFinding, ...]:
    """A later cause goes before an earlier one only if it gains clearly more."""
    ordered: list[TraceFinding] = []
    for finding in findings:
        worse = [
            place
            for place, other in enumerate(ordered)
            if finding.predicted_speedup > _CLEARLY * other.predicted_speedup
        ]
        ordered.insert(min(worse, default=len(ordered)), finding)
    return tuple(ordered)


def _finding(suspect: Suspect, kept: list[Suspect], gains: _Gains) -> TraceFinding:
    fix, fixes = suspect.fix, [other.fix for other in kept]
    speedup, evidence, doubt = gains.speedup(fix), suspect.evidence, suspect.doubt
    for other in kept:
        if other.cause == suspect.unlocks and gains.speedup(other.fix) > speedup:
            evidence += (
                f" Removing it alone gives {speedup:.2f}x; the gain below is with the graph."
            )
            speedup, doubt = gains.speedup(other.fix), other.doubt
    share = gains.share(fix, *fixes[: fixes.index(fix)])
    return TraceFinding(
        cause=suspect.cause,
        lost_share=share,
        evidence=evidence,
        advice=suspect.advice,
        predicted_speedup=speedup,
        predicted_speedup_low=1 + (speedup - 1) * doubt[0],
        predicted_speedup_high=1 + (speedup - 1) * doubt[1],
        speedup_after_other_fixes=gains.speedup(*fixes) / gains.speedup(*set(fixes) - {fix}),
        culprit=suspect.culprit,
    )


def _alibi(suspect: Suspect, gains: _Gains) -> str:
    if (speedup := gains.speedup(suspect.fix)) < _WORTH_SHOWING:
        return suspect.alibi or "removing it gains nothing"
    return "; ".join(filter(None, [suspect.alibi, f"removing it gives {speedup:.2f}x"]))


def _what_ifs(gains: _Gains, found: list[str]) -> tuple[WhatIf, ...]:
    """Each fix that helps, each pair that is more than its parts, and all findings together."""
    pairs = [
        pair
        for pair in combinations(gains.fixes, 2)
        if set(pair) & set(found)
        and gains.speedup(*pair) > _DIFFERENT * gains.speedup(pair[0]) * gains.speedup(pair[1])
    ]
    pairs = sorted(pairs, key=lambda pair: -gains.speedup(*pair))[:_PAIRS_SHOWN]
    paired = {name for pair in pairs for name in pair} | set(found)
    alone = [(n,) for n in gains.fixes if n in paired or gains.speedup(n) >= _WORTH_SHOWING]
    every = dict.fromkeys([*alone, *pairs, *[tuple(found)] * bool(found)])
    return tuple(WhatIf(names, gains.speedup(*names)) for names in every)
