"""A load whose answers do not show the engine's steps, since they came whole.

The engine is diagnosed as a watch would, for all its clients. The requests' own times then say how
much of them passed in it.
"""

from collections.abc import Iterator

import numpy as np
from msgspec import structs

from stallscope.causes.base.cause import Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.causes.base.knob_values import propose
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.findings import Remedy
from stallscope.diagnosis.load.counted import count_load
from stallscope.diagnosis.rank import Ranking, rank
from stallscope.diagnosis.results import Diagnosis, findings_of
from stallscope.diagnosis.verdict import Assessment, Speed, UnexplainedLoss, unexplained_losses
from stallscope.diagnosis.watch import caveats, replicas
from stallscope.diagnosis.watch.analysis import LEAST_BUSY_S, watch_budget, watch_limit
from stallscope.diagnosis.watch.model import WatchModel
from stallscope.diagnosis.watch.totals import SEVERAL_RESETS, add_to
from stallscope.engines.catalogue import ROUTERS, engine_named
from stallscope.engines.engine import Signal
from stallscope.run.reader import Run
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Level, ratio
from stallscope.signals.settings import settings_with_implied
from stallscope.timeline.budget import Phase, add_lines, share_in
from stallscope.timeline.gauges.requests import with_request_gauges
from stallscope.timeline.gauges.timeline import Basis
from stallscope.timeline.replicas.gateway import as_seen_by_client
from stallscope.timeline.state import State

_READING_S = 0.5
_LEAST_COUNTED_SHARE = 0.8
# A slot takes memory, and a load may have thousands of inputs in flight.
_MOST_TIMES_SLOTS = 8


def _has_other_engines(run: Run, ok: Requests) -> bool:
    """The page of metrics is of several servers in turn, or counts only some of the requests."""
    if run.engines:
        return False
    metrics, count = Metrics(run), f"{Signal.E2E_S}.count"
    missed = 0 < metrics.gained(count) < _LEAST_COUNTED_SHARE * (ok.inputs.clip(min=1).sum() - 1)
    changing = metrics.server_changes() >= SEVERAL_RESETS
    return missed or changing or run.manifest.server.engine in ROUTERS


class CountedLoad:
    """Some of the load must have succeeded."""

    def __init__(self, run: Run, sent: Requests) -> None:
        self._run, self._ok = run, (load := sent.answered_load()).where(load.ok)
        self._pooled = _has_other_engines(run, self._ok)
        run = as_seen_by_client(run) if self._pooled else run
        gauged = with_request_gauges(run, load)
        self._own_gauges = gauged is None
        self.totals = totals = count_load(gauged or run, sent)
        ok, self.ranking = self._ok, Ranking()
        unsent_s, open_s = (ok.sent_s - ok.scheduled_s).sum(), (ok.last_s - ok.sent_s).sum()
        inside_s = self._inside_s(float(open_s))
        self._judged = inside_s > 0 and totals.busy_s >= LEAST_BUSY_S * (not totals.steps)
        lines = [(Phase.CLIENT, State.UNSENT, unsent_s)]
        # From the engine's request-seconds to ours.
        self._scale = float(ratio(inside_s, totals.total_s))
        if self._judged:
            add_to(totals.outside, State.TRANSIT, (open_s - inside_s) / self._scale)
            lines += [(n.phase, n.state, n.seconds * self._scale) for n in watch_budget(totals)]
            add_to(totals.outside, State.UNSENT, unsent_s / self._scale)
            totals.undisturbed_s += (open_s - inside_s + unsent_s) / self._scale
            model = WatchModel(totals, Basis.REQUESTS, lambda at_s: "")
            self.ranking = rank(model.candidates, model)
        self.budget = add_lines(lines) if self._judged else ()

    def _inside_s(self, open_s: float) -> float:
        """Of the time that requests were open. All of it, unless the engine's counts say less."""
        totals, ok = self.totals, self._ok
        if not totals.total_s or self._pooled:
            return 0.0
        if totals.basis is not Basis.REQUESTS or (self._own_gauges and ok.inputs.any()):
            return open_s
        metrics = Metrics(self._run)
        counters = totals if self._own_gauges else metrics
        if timed_s := counters.gained(f"{Signal.E2E_S}.sum") * bool(ok.inputs.max() <= 1):
            return min(timed_s, open_s)
        # A gauge may miss a request until its next reading, which is no sign that it was elsewhere.
        gauge = metrics.series.get(Signal.RUNNING)
        apart_s = np.diff(gauge.time_s) if gauge else np.zeros(0)
        reading_s = max(float(ratio(apart_s @ apart_s, apart_s.sum())), _READING_S)
        return totals.total_s if open_s - totals.total_s > reading_s * len(ok) else open_s

    @property
    def losses(self) -> list[UnexplainedLoss]:
        untimed = caveats.untimed(self.totals, self.ranking) if self._ok.tokens.any() else ()
        return [*unexplained_losses(self.budget), *map(UnexplainedLoss, untimed)]

    @property
    def speed(self) -> Speed:
        why = "answers that come whole do not show what a step takes"
        if not self._ok.tokens.any() and self._ok.inputs.any():
            why = "there is no reference for the steps of a model that generates nothing"
        if not self._judged:
            why = "the engine was not seen at work for long enough"
            if self.totals.basis is not Basis.REQUESTS:
                why = "the answers came whole, and the engine's metrics were not seen"
        if self._pooled:
            why = "several engines seem to answer behind this URL; name each with --metrics"
        return Speed(Assessment.UNKNOWN, why)

    def with_findings(self, result: Diagnosis) -> Diagnosis:
        findings = (
            structs.replace(
                one, lost_seconds=one.lost_seconds * self._scale, predicted_ttft_speedup=1.0
            )
            for one in findings_of(self.ranking)
        )
        explained = self.ranking.ranked or self.losses or not self._judged
        result = structs.replace(
            result,
            warnings=(*result.warnings, *(loss.sentence for loss in self.losses)),
            budget=self.budget,
            findings=tuple(findings),
            remedies=() if self.totals.replicas else tuple(self._remedies()),
            ruled_out=self.ranking.ruled_out,
            limit=None if explained else watch_limit(self.totals),
            steps=self.totals.steps,
            not_seen=tuple(self._not_seen()),
            unexplained_share=share_in(self.budget, State.UNEXPLAINED) if self._judged else None,
            joint_speedup=self.ranking.joint_speedup if self._judged else None,
        )
        return replicas.located(result, self.totals) if self.totals.replicas else result

    def _remedies(self) -> Iterator[Remedy]:
        """Without a replay of requests, a queue gets a slot for each that was sent at once."""
        server, ok, settings = self._run.manifest.server, self._ok, settings_with_implied(self._run)
        knobs = engine_named(server.engine).knobs
        sequences = np.maximum(ok.inputs, ok.choices).astype(float)
        most = round(Level.of_intervals(ok.sent_s, ok.last_s, sequences).levels.max())
        most = min(most, _MOST_TIMES_SLOTS * (server.slots or most))
        for one in self.ranking.ranked:
            changes = CAUSES[one.candidate.cause].undo(one.candidate, self._run).changes
            if State.WAITING in one.candidate.scenario.removed and most > (server.slots or 0):
                changes = propose(knobs.slots, [(most, one.gain.speedup)], settings).changes
            if changes:
                yield Remedy(one.candidate.cause, changes, one.gain.speedup)

    def _not_seen(self) -> Iterator[str]:
        totals, generated = self.totals, bool(self._ok.tokens.any())
        yield from (f"{signal} ({why})" for signal, why in totals.not_seen.items())
        if totals.basis is not Basis.REQUESTS:
            yield "a queue (it takes the engine's metrics, or its number of slots)"
        if not self._own_gauges:
            yield (
                "other clients and replicas, and whether a request waited in the engine or before "
                "it (the queue is counted from this load's open requests)"
            )
        if not totals.steps:
            unlock = engine_named(self._run.manifest.server.engine).advice.start_probe
            unlock = unlock or "this engine has no probe"
            yield f"engine steps (short stalls pass as work; {unlock})"
        unseen = ", ".join(
            cause.id
            for cause in CAUSES.values()
            if cause.looks_at(LoadEvidence) and cause.id not in totals.accounts
            if cause.needs is Source.LOAD
        )
        yield f"causes that take a stream to find ({unseen}{'; stream the answers' * generated})"
