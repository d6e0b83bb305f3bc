"""Replays each suspect alone and with the others, and keeps those that cost a noticeable share."""

from dataclasses import dataclass
from itertools import combinations

from stallscope.analysis.trace import changes
from stallscope.analysis.trace.replay import Change
from stallscope.analysis.trace.study import Study
from stallscope.causes.findings import RuledOut
from stallscope.causes.trace import device, host, ranks
from stallscope.causes.trace.results import TraceFinding, WhatIf
from stallscope.causes.trace.suspect import Suspect

# Where two fixes would recover the same time, the earlier cause has it: it is the more particular.
_CAUSES = (
    ranks.rank_straggler,
    ranks.pipeline_bubble,
    host.input_stall,
    device.transfer_bound,
    ranks.slow_link,
    host.host_sync,
    host.launch_bound,
    device.slow_kernel,
    device.small_kernels,
)
_NOTICEABLE_SHARE = 0.1
# A wait that keeps a pass out of a graph is to blame if the graph would take out this share.
_WORTH_A_GRAPH = 0.25
_WORTH_SHOWING = 1.02
# Gains within this factor are a tie, and a pair beyond it is more than its parts.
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
    suspects = [suspect for cause in _CAUSES if (suspect := cause(study))]
    faster = study.everywhere(
        lambda rank: changes.faster(rank, rank.process.operations.is_kernel, 2)
    )
    gains = _Gains(study, {s.fix: s.change for s in suspects} | {_FASTER: faster})
    kept: list[Suspect] = []
    for suspect in suspects:
        if _is_finding(suspect, kept, suspects, gains, _least_share(study, suspect)):
            kept.append(suspect)
    fixes = [suspect.fix for suspect in kept]
    findings = [_finding(suspect, kept, gains) for suspect in kept]
    lead = {f.cause: _DIFFERENT ** -(place / 2) for place, f in enumerate(findings)}
    findings.sort(key=lambda finding: -finding.predicted_speedup * lead[finding.cause])
    ruled_out = [RuledOut(s.cause, _alibi(s, gains)) for s in suspects if s.fix not in fixes]
    return Ranking(
        tuple(findings),
        tuple(ruled_out),
        _what_ifs(gains, fixes),
        gains.change(*fixes),
        gains.speedup(*fixes),
    )


def _least_share(study: Study, suspect: Suspect) -> float:
    """Where the device stood still unseen, its host may only have been waiting for it."""
    blames_host = suspect.cause in ("launch-bound", "host-sync")
    return max(_NOTICEABLE_SHARE, study.unexplained_idle_share * blames_host)


def _is_finding(
    suspect: Suspect, kept: list[Suspect], every: list[Suspect], gains: _Gains, least: float
) -> bool:
    fix, before = suspect.fix, [earlier.fix for earlier in kept]
    if not suspect.evidence:
        return False
    share = gains.share(fix, *before)
    if unlocked := [other.fix for other in every if other.cause == suspect.unlocks]:
        if gains.share(unlocked[0], *before) >= max(_WORTH_A_GRAPH, least):
            return True
    elif suspect.cause == "pipeline-bubble":
        # Slow kernels hide it, and it hides what faster ones would gain.
        share = max(share, gains.share(fix, _FASTER, *before) * gains.speedup(_FASTER, *before))
    elif suspect.cause == "small-kernels" and "graph" in before:
        # Fewer kernels are another way to fewer launches.
        share = max(share, gains.share(fix) / 2)
    return share >= least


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
