"""What fixes would gain in a trace: its graph is replayed with each alone, and with the others."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from stallscope.causes.base.candidate import Candidate, GraphFix
from stallscope.causes.base.registry import detect_all
from stallscope.diagnosis.rank import Model, Ranking
from stallscope.diagnosis.trace.results import TraceFinding, WhatIf
from stallscope.whatif.gains import Gain
from stallscope.whatif.graph import changes
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.replay import Change

_WORTH_SHOWING = 1.02
# Beyond this factor, a pair is more than its parts.
_DIFFERENT = 1.05
_PAIRS_SHOWN = 3
_FASTER = "kernels-2x"


def _fix(candidate: Candidate) -> GraphFix:
    assert candidate.graph_fix
    return candidate.graph_fix


def _names(candidates: Iterable[Candidate]) -> list[str]:
    return [_fix(one).name for one in candidates]


class GraphModel(Model):
    resolution = 1.15

    def __init__(self, trace: TraceAnalysis) -> None:
        self._trace, self.total_s = trace, trace.unprofiled_s
        found: list[Candidate] = []
        for one in sorted(detect_all(trace), key=lambda one: _fix(one).precedence):
            symptoms = (n for n, name in enumerate(_names(found)) if name == _fix(one).explains)
            found.insert(next(symptoms, len(found)), one)
        faster = trace.everywhere(
            lambda rank: changes.faster(rank, rank.process.operations.is_kernel, 2)
        )
        every = {_fix(one).name: _fix(one).change for one in found} | {_FASTER: faster}
        self._changes = {name: change for name, change in every.items() if change}
        self._known: dict[frozenset[str], float] = {}
        self.candidates = [replace(one, ruled_out_reason=self._reason(one)) for one in found]

    def change(self, fixed: Iterable[Candidate]) -> Change:
        return self._together(_names(fixed))

    def speedup(self, fixed: Sequence[Candidate]) -> float:
        return self._speedup(*_names(fixed))

    def gain(self, candidate: Candidate, confirmed: Sequence[Candidate]) -> Gain:
        """That of the fix that it unblocks, if that is larger."""
        unblocked = (one for one in confirmed if _fix(one).name == _fix(candidate).unblocks)
        best = max((candidate, *unblocked), key=lambda one: self.speedup([one]))
        speedup = self.speedup([best])
        return best.uncertainty(Gain(speedup, speedup, speedup, speedup))

    def share(self, candidate: Candidate, earlier: Sequence[Candidate]) -> float:
        return self._share(_fix(candidate).name, *_names(earlier)) if candidate.evidence else 0.0

    def matters_anyway(self, candidate: Candidate, earlier: Sequence[Candidate]) -> bool:
        fix, before, shares = _fix(candidate), _names(earlier), [0.0]
        if not candidate.evidence:
            return False
        if fix.hidden_by_kernels:
            shares.append(self._share(fix.name, _FASTER, *before) * self._speedup(_FASTER, *before))
        if fix.alternative_to in before:
            shares.append(self._share(fix.name) / 2)
        blocked = (one for one in self.candidates if _fix(one).name == fix.unblocks)
        return max(shares) >= candidate.least_share or any(
            self._share(_fix(one).name, *before) >= one.least_share for one in blocked
        )

    def findings(self, ranking: Ranking) -> Iterator[TraceFinding]:
        for one in ranking.ranked:
            fields, alone = one.fields() | one.speedups(), self.speedup([one.candidate])
            if one.gain.speedup > alone:
                fields["evidence"] += (
                    f" Removing it alone gives {alone:.2f}x; the gain below is with the graph."
                )
            yield TraceFinding(**fields)

    def what_ifs(self, ranking: Ranking) -> tuple[WhatIf, ...]:
        """Each fix that helps, each pair that is more than its parts, and all findings together."""
        found = [name for name in _names(self.candidates) if name in _names(ranking.confirmed)]
        pairs = [
            pair
            for pair in combinations(self._changes, 2)
            if set(pair) & set(found)
            and self._speedup(*pair) > _DIFFERENT * self._speedup(pair[0]) * self._speedup(pair[1])
        ]
        pairs = sorted(pairs, key=lambda pair: -self._speedup(*pair))[:_PAIRS_SHOWN]
        paired = {name for pair in pairs for name in pair} | set(found)
        alone = [(n,) for n in self._changes if n in paired or self._speedup(n) >= _WORTH_SHOWING]
        every = dict.fromkeys([*alone, *pairs, *[tuple(found)] * bool(found)])
        return tuple(WhatIf(names, self._speedup(*names)) for names in every)

    def _together(self, names: Collection[str]) -> Change:
        return sum((change for name, change in self._changes.items() if name in names), Change())

    def _speedup(self, *names: str) -> float:
        if (key := frozenset(names).intersection(self._changes)) not in self._known:
            self._known[key] = self._trace.speedup(self._together(key))
        return self._known[key]

    def _share(self, name: str, *after: str) -> float:
        """Of the time as it is, what this fix takes out once those are made."""
        return max(1 / self._speedup(*after) - 1 / self._speedup(name, *after), 0.0)

    def _reason(self, candidate: Candidate) -> str:
        reason = candidate.ruled_out_reason
        if (speedup := self.speedup([candidate])) < _WORTH_SHOWING:
            return reason or "removing it gains nothing"
        return "; ".join(filter(None, [reason, f"removing it gives {speedup:.2f}x"]))
