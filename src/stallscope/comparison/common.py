"""Reduces sides that are not both loads of ours to what both have, and says what is left out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stallscope.comparison import conditions as named
from stallscope.comparison.conditions import Conditions
from stallscope.comparison.intervals import ASSUMED_SD, MIN_BLOCKS
from stallscope.comparison.metrics import E2E_PER_TOKEN, RUNNING_PER_TOKEN, STEP
from stallscope.comparison.samples import RunSample, StageSample
from stallscope.comparison.sources import traces
from stallscope.comparison.sources.benchmarks import summarise_load
from stallscope.comparison.stages import has_requests, matching_stages, summaries
from stallscope.comparison.summary import REPEATS, Summary
from stallscope.errors import InputError

Side = Sequence[RunSample]

# The verdict is about the first of these that both sides have.
_PREFERRED = ("e2e_ms", E2E_PER_TOKEN, RUNNING_PER_TOKEN, STEP, "tpot_ms", "ttft_ms")
# Beside the first, these say nothing new.
_IMPLIED = {"e2e_ms": (E2E_PER_TOKEN, RUNNING_PER_TOKEN), STEP: ("tpot_ms",)}
# Each kind of input spells these in its own way.
_SPELLED_APART = ("server.model", "server.url", "host.gpus", "kernel.attention", "kernel.experts")
_MEASURED = {
    named.PROMPT_LENGTH: "prompt_tokens",
    named.OUTPUT_LENGTH: "output_tokens",
    named.PROMPT_RATIO: "prompt_ratio",
    named.UNCACHED: "uncached_tokens",
    named.IN_FLIGHT: "in_flight",
    named.BATCH: "batch",
}


class Common:
    """`a` and `b` have a summary in each run. `not_compared` are figures that one side lacks."""

    def __init__(self, a: Side, b: Side, metric: str | None) -> None:
        sides = [[one for run in side for one in _summarised(run)] for side in (a, b)]
        self._sources = [_summary(side[0]).source for side in sides]
        own = [{name for run in side for name in _summary(run).figures} for side in sides]
        shared = own[0] & own[1]
        self._other_vantage = len({_summary(run).at_client for s in sides for run in s}) > 1
        if self._other_vantage:
            # Much of a short wait for the first token may pass outside the engine.
            shared -= {"ttft_ms"}
        self.metric = self._choose(metric, shared, own, sides)
        implied = {name for whole in shared for name in _IMPLIED.get(whole, ())} - {self.metric}
        self.not_compared = tuple(sorted((own[0] | own[1]) - shared - implied))
        shared -= implied
        self._all = [_with_figure(side, self.metric) for side in sides]
        self.a, self.b = (self._reduced(side, shared) for side in self._all)

    def _choose(
        self, asked: str | None, shared: set[str], own: list[set[str]], sides: Sequence[Side]
    ) -> str:
        if chosen := next((n for n in ([asked] if asked else _PREFERRED) if n in shared), None):
            return chosen
        # Failures, and the settings in two logs, are worth a result without any figure.
        stages = [stage for side in sides for run in side for stage in run.stages]
        failing = any((stage.failed and not stage.ok) or stage.server_gone for stage in stages)
        if failing or (self._sources == ["a log"] * 2 and not asked):
            return asked or _PREFERRED[0]
        has = (
            f"{side} is {source} with {', '.join(sorted(names)) or 'no timed work'}"
            for side, source, names in zip("AB", self._sources, own, strict=True)
        )
        lack = f"do not both have {asked}" if asked else "have no figure in common"
        raise InputError(f"the sides {lack}: {', and '.join(has)}")

    def _reduced(self, side: Side, shared: set[str]) -> list[RunSample]:
        every = [run for own in self._all for run in own]
        both = set.intersection(*(set(_conditions(run)) for run in every))
        if len({_summary(run).source for run in every}) > 1:
            both -= {*_SPELLED_APART, named.GRAPH_SHARE}
        # A flag that one side lacks is unset there only if that side lists its flags.
        if all(run.parts.setup.server.options is not None for run in every):
            given = (one for run in every for one in run.parts.setup.server.options or ())
            both |= {named.option_name(one.name) for one in given}
        if all(_summary(run).load is not None and _summary(run).at_client for run in every):
            both |= {f"{named.LOAD}concurrency", f"{named.LOAD}rate_per_s"}
            both -= {named.IN_FLIGHT, named.BATCH}
        if named.PROMPT_LENGTH in both:
            both -= {named.PROMPT_RATIO}
        reduced = []
        for run in side:
            summary = _summary(run)
            figures = {name: ms for name, ms in summary.figures.items() if name in shared}
            stage = replace(run.stages[0], summary=replace(summary, figures=figures))
            kept = {name: value for name, value in _conditions(run).items() if name in both}
            reduced.append(replace(run, stages=(stage,), conditions=kept))
        return reduced

    def warnings(self) -> Iterator[str]:
        if self._sources[0] != self._sources[1]:
            kinds = "A is {}, and B is {}".format(*self._sources)
            yield f"{kinds}, so only the conditions that both record are compared."
        if self.not_compared:
            yield f"These could not be compared: {', '.join(self.not_compared)}."
        if self._sources == ["a log"] * 2 and not _summary(self.a[0]).figures:
            yield "A log shows a speed only if it times requests, or has enough reports of load."
        if self._other_vantage:
            yield "One side was timed by a client, and the other inside the engine."
        matched = matching_stages([self.a, self.b])
        if sum(len(side) for stage in matched for side in stage) < len(self.a) + len(self.b):
            yield "Loads, or kinds of step, that only one side has are left out."
        yield from dict.fromkeys(self._noise(a, b) for a, b in matched if summaries(a)[0].figures)
        if any("real.succeeded" in run.conditions for run in self.a):
            yield "These tables do not say how many requests failed."
        for name, side in zip("AB", (self.a, self.b), strict=True):
            own = (warning for run in side for warning in run.diagnosis.warnings)
            yield from (f"{name}: {warning}" for warning in dict.fromkeys(own))

    def _noise(self, a: Sequence[StageSample], b: Sequence[StageSample]) -> str:
        if min(len(a), len(b)) >= REPEATS:
            return "The intervals come from the repeats, and hold if the sides took turns."
        if self._sources == [traces.SOURCE] * 2:
            return "A trace is a moment of one run, so the intervals rest on an assumed noise."
        measured = (self.metric in one.sd and one.source != "a log" for one in summaries([*a, *b]))
        long_enough = all(len(one.served) >= MIN_BLOCKS * one.width for one in (*a, *b))
        if (has_requests(a, b) and long_enough) or all(measured):
            return "The intervals come from blocks of each side, and miss what a restart changes."
        return (
            f"Means alone do not show their noise, so a side is assumed to vary by "
            f"{ASSUMED_SD:.0%}, and by more if it has few requests."
        )


def _summarised(run: RunSample) -> Iterator[RunSample]:
    return iter([run]) if run.stages[0].summary else summarise_load(run)


def _summary(run: RunSample) -> Summary:
    return summaries(run.stages)[0]


def _with_figure(side: Side, metric: str) -> Side:
    """Runs without it are kept only for their failures."""
    return [run for run in side if metric in _summary(run).figures or run.stages[0].failed] or side


def _conditions(run: RunSample) -> Conditions:
    stage, traffic = run.stages[0].stage, _summary(run).traffic
    told = {"concurrency": stage.concurrency, "rate_per_s": stage.rate_per_s}
    found = {name: v for name, v in run.conditions.items() if name not in _MEASURED}
    found = {name: v for name, v in found.items() if name.removeprefix(named.LOAD) not in told}
    found |= {f"{named.LOAD}{name}": f"{value:g}" for name, value in told.items() if value}
    return found | {name: v for name, own in _MEASURED.items() if (v := getattr(traffic, own))}
