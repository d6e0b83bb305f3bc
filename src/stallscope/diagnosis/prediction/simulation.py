"""Plays traffic on a fitted server, and reads the outcome as a client's records."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
from msgspec import structs

from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.results import Settings
from stallscope.run.manifest import Slo, Stage
from stallscope.signals.goodput import goodput
from stallscope.signals.requests import Requests
from stallscope.signals.series import Columns, Floats, Ints, ratio
from stallscope.whatif.fitted.model import StepModel
from stallscope.whatif.jobs import Job
from stallscope.whatif.serving import Clients, Engines, Played, play


@dataclass(frozen=True)
class Demand:
    """A stage's requests, with the class of each, and what a chat template adds in each class."""

    stage: Stage
    jobs: Sequence[Job]
    classes: Sequence[str]
    template_tokens: Mapping[str, int] = field(default_factory=dict)

    def first(self, count: int) -> "Demand":
        jobs = [*self.jobs[:count]]
        jobs[-1] = structs.replace(jobs[-1], continues=False)
        return replace(self, jobs=jobs, classes=self.classes[:count])

    @property
    def turns(self) -> float:
        """The requests of a conversation, on average."""
        return len(self.jobs) / sum(not job.continues for job in self.jobs)


@dataclass(frozen=True)
class StepLog(Columns):
    """A row for each run of like steps of an engine, in the order of time."""

    end_s: Floats
    step_s: Floats
    steps: Floats
    batch: Floats
    context: Floats
    tokens: Floats
    held: Floats

    @property
    def length_s(self) -> Floats:
        return self.step_s * np.maximum(self.steps, 1)


@dataclass(frozen=True)
class Server:
    basis: Basis
    model: StepModel
    settings: Settings

    @cached_property
    def engines(self) -> Engines:
        limits = self.basis.limits(self.settings)
        model = replace(self.model, graph_tokens=self.basis.graph_tokens(self.settings))
        times = model.times(limits.slots * self.basis.most_choices, int(limits.batch_tokens))
        return Engines(limits, times, None, self.settings.replicas, self.settings.routing)

    def serve(self, demand: Demand) -> "Outcome":
        stage, jobs = demand.stage, demand.jobs
        end_s = stage.duration_s or math.inf
        clients = Clients(stage.closed_loop, stage.concurrency or len(jobs), end_s)
        return Outcome(self, demand, play(jobs, clients, self.engines))


@dataclass(frozen=True)
class Outcome:
    server: Server
    demand: Demand
    played: Played

    @cached_property
    def logs(self) -> list[StepLog]:
        columns = len(fields(StepLog))
        return [StepLog(*np.reshape(rows, (-1, columns)).T) for rows in self.played.served.steps]

    @cached_property
    def log(self) -> StepLog:
        return StepLog.concatenate(self.logs)

    @cached_property
    def requests(self) -> Requests:
        """Those that were sent. What a simulation does not know is NaN."""
        served, jobs = self.played.served, self.demand.jobs
        scheduled_s, first_s, last_s = map(
            np.array, (self.played.scheduled_s, served.first_s, served.last_s)
        )
        steps, prompt, choices = np.array(
            [
                [j.decode_steps for j in jobs],
                [j.prompt_tokens for j in jobs],
                [j.sequences for j in jobs],
            ],
            float,
        )
        out_s, names = self.server.engines.times.return_s, np.array(self.demand.classes, object)
        asked = prompt.copy()
        for name, tokens in self.demand.template_tokens.items():
            asked[names == name] -= tokens
        failure = np.full(len(jobs), "", object)
        failure[served.failed] = "error-event"
        known = {
            "id": np.arange(len(jobs)),
            "class_name": names,
            "turn": np.array([False, *(job.continues for job in jobs[:-1])], int),
            "failure": failure,
            "counted_by": np.full(len(jobs), "simulation", object),
            **dict.fromkeys(("scheduled_s", "sent_s"), scheduled_s),
            **dict.fromkeys(("first_s", "answer_s"), first_s + out_s),
            "last_s": last_s + out_s,
            "tpot_s": np.where(steps > 0, ratio(last_s - first_s, steps), np.nan),
            "longest_gap_s": self._longest_gaps_s(first_s, last_s),
            "prompt_tokens": prompt,
            "asked_prompt_tokens": asked,
            **dict.fromkeys(("tokens", "asked_tokens"), (steps + 1) * choices),
        }
        unknown = dict.fromkeys((one.name for one in fields(Requests)), np.full(len(jobs), np.nan))
        return Requests(**unknown | known).where(~np.isnan(last_s))

    @property
    def duration_s(self) -> float:
        start_s, end_s = self.requests.span_s
        return end_s - start_s

    @property
    def cached_share(self) -> float:
        return float(self.played.served.cached_tokens / self.requests.prompt_tokens.sum())

    def within(self, slo: Slo) -> float:
        return goodput(self.requests, slo, self.duration_s).share

    def _longest_gaps_s(self, first_s: Floats, last_s: Floats) -> Floats:
        longest_s, engine = np.zeros(len(first_s)), np.array(self.played.engine)
        for number, log in enumerate(self.logs):
            own: Ints = np.flatnonzero((engine == number) & (last_s > first_s))
            if not len(own):
                continue
            spans = np.searchsorted(log.end_s, [first_s[own], last_s[own]], "right").T.ravel()
            # A step that only prefills adds to the gap of the next one that decodes.
            stopped_s = np.cumsum(log.step_s * (log.steps == 0))
            before_s = np.maximum.accumulate(np.append(0, stopped_s * (log.steps > 0))[:-1])
            gaps_s = np.append((log.step_s + stopped_s - before_s) * (log.steps > 0), 0)
            longest_s[own] = np.maximum.reduceat(gaps_s, spans)[::2]
        for index, stopped in self.played.served.preempted_s.items():
            longest_s[index] = max(longest_s[index], stopped)
        return longest_s
