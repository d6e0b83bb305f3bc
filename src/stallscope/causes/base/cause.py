"""A cause: how it is detected and remedied. Its module's docstring is its page in the manual."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.evidence import Evidence, LoadEvidence
from stallscope.engines.catalogue import engine_named
from stallscope.engines.knobs import Feature, Knobs, Settings
from stallscope.engines.variables import SWITCHES
from stallscope.run.experiment import Change
from stallscope.run.reader import Run
from stallscope.run.startup import Setting
from stallscope.signals.settings import settings_with_implied
from stallscope.timeline.state import State
from stallscope.whatif.scenario import Scenario


class Source(StrEnum):
    """The least that a cause needs, in the manual's words."""

    LOAD = "a load"
    METRICS = "a load or `/metrics`"
    HOST = "the host"
    PROBE = "the probe"
    LOAD_AND_HOST = "a load and the host"
    LOAD_AND_PROBE = "a load and the probe"
    REPLICAS = "several replicas"
    HISTORY = "a history"
    TRACE = "a trace"
    LOG = "a log of the start"


@dataclass(frozen=True)
class Proposal:
    """Values of a setting that are each worth a trial, and the `metric` that they should improve.

    Without a `speedup`, the finding's own is expected.
    """

    changes: tuple[Change, ...] = ()
    speedup: float | None = None
    metric: str = "e2e_ms"


@dataclass(frozen=True)
class Cause:
    """`states` are its losses on a timeline. Of the `detectors`, the one whose annotation fits the
    evidence most closely is called, and returns None if the cause cannot be looked for.

    `settings` can bring it about. Its remedy undoes those and the engine's switches for `feature`,
    unless it has a `remedy` of its own. `trace_terms` are the parts of a traced step that it moves.
    """

    id: str
    # None under `python -OO`.
    doc: str | None
    needs: Source
    tested_on: str
    detectors: tuple[Callable[[Any], Candidate | None], ...]
    states: tuple[State, ...] = ()
    settings: tuple[str, ...] = ()
    trace_terms: tuple[str, ...] = ()
    feature: Feature | None = None
    remedy: Callable[[LoadEvidence, Knobs, Settings], Proposal] | None = None

    @property
    def summary(self) -> str:
        return " ".join((self.doc or "").partition("\n\n")[0].split())

    def looks_at(self, kind: type) -> bool:
        return self._dispatcher.dispatch(kind) is not _not_looked_for

    def detect(self, seen: object) -> Candidate | None:
        if (found := self._dispatcher(seen)) is None:
            return None
        if not isinstance(seen, Evidence):
            return replace(found, cause=self.id)
        timeline, settings = seen.timeline, [s for s in seen.settings if s.name in self.settings]
        assumed = (timeline.assumed[state] for state in self.states if state in timeline.assumed)
        return replace(
            found,
            cause=self.id,
            lost_s=float(timeline.lost_to(self.states).sum()),
            scenario=Scenario(frozenset(self.states)),
            assumed=(*assumed, *found.assumed),
            settings=tuple(settings),
            evidence=" ".join([found.evidence, *map(_say, settings)]),
        )

    def propose(self, found: Candidate, seen: LoadEvidence) -> Proposal:
        if found.changes:
            return Proposal(found.changes)
        if self.remedy:
            knobs = engine_named(seen.run.manifest.server.engine).knobs
            return self.remedy(seen, knobs, settings_with_implied(seen.run))
        return self.undo(found, seen.run)

    def undo(self, found: Candidate, run: Run) -> Proposal:
        knobs, settings = engine_named(run.manifest.server.engine).knobs, settings_with_implied(run)
        changes = [
            s.change for s in knobs.switches if s.feature is self.feature and s.fits(settings)
        ]
        changes += [Change(env={s.name: "0"}) for s in found.settings if s.name in SWITCHES]
        return Proposal((sum(changes, Change()),) * bool(changes))

    @cached_property
    def _dispatcher(self) -> "functools._SingleDispatchCallable[Candidate | None]":
        dispatcher = functools.singledispatch(_not_looked_for)
        for detector in self.detectors:
            dispatcher.register(detector)
        return dispatcher


def _not_looked_for(seen: object) -> Candidate | None:
    return None


def _say(setting: Setting) -> str:
    if not setting.fell_back:
        return f"The server runs with {setting.name} {setting.in_effect}."
    asked = f", though {setting.asked} was asked for" if setting.asked else ""
    return f"The engine fell back to {setting.name} {setting.in_effect}{asked}."
