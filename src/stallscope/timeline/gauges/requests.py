"""Gauges from a load's own open requests, where the engine's are missing or would mislead.

An input to embed or rank comes and goes within one step, and engines set their gauges only between
steps. They also count each input as a request, though its client waits for the last.
"""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
from msgspec import structs

from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import BatchMember
from stallscope.run.reader import Run
from stallscope.run.schema import text_array
from stallscope.run.tables import TICK_S, Metric, Outcome, Purpose, Request, Row
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Level
from stallscope.timeline.host import Host
from stallscope.timeline.stepcost import StepCost, cheapest_step_tokens

# With more of the engine's time for a request in its queue, its steps are taken to be full.
_QUEUED_SHARE = 0.1
_SLOPE_ERROR = 0.15


def with_request_gauges(run: Run, load: Requests) -> Run | None:
    """Requests beyond the slots must wait, in the engine or before it.

    None if the engine's own gauges are better, or if it is not known how many it runs at once.
    """
    metrics, inputs = Metrics(run), float(load.inputs.mean()) * bool(load.inputs.all())
    if run.engines or metrics.engines or (Signal.RUNNING in metrics.series and not inputs):
        return None
    declared = run.manifest.server.slots
    if not (slots := _inputs_in_a_step(metrics, declared) if inputs else declared):
        return None
    running = math.ceil(min(slots / (inputs or load.choices.mean()), len(load)))
    time_s = np.arange(load.span_s[0], load.span_s[1] + TICK_S, TICK_S)
    held = Level.of_intervals(load.sent_s, load.last_s).at(time_s).round()
    time_ns = np.tile(run.manifest.started_ns + (time_s * NS_PER_S).astype(np.int64), 2)
    names = [name.value for name in (Signal.RUNNING, Signal.WAITING) for _ in time_s]
    values = np.append(held.clip(max=running), (held - running).clip(min=0))
    columns = [time_ns, time_ns, text_array(names), values, text_array([""] * len(names))]
    tables: dict[type[Row], pa.Table] = {
        Metric: pa.table(columns, schema=run.tables[Metric].schema),
        BatchMember: run.tables[BatchMember][:0],
    }
    server = structs.replace(run.manifest.server, slots=declared if declared == running else None)
    manifest = structs.replace(run.manifest, server=server)
    return replace(run, manifest=manifest, tables=run.tables | tables)


def _inputs_in_a_step(metrics: Metrics, declared: int | None) -> float | None:
    """A step's tokens may set the limit too, which only the engine's counts show."""
    if not (inputs := metrics.gained(f"{Signal.E2E_S}.count")):
        return declared
    queued_s, total_s = (metrics.gained(f"{name}.sum") for name in (Signal.QUEUE_S, Signal.E2E_S))
    steps = metrics.gained(f"{Signal.STEP_TOKENS}.count")
    if steps and queued_s >= _QUEUED_SHARE * total_s:
        return min(max(round(inputs / steps), 1), declared or math.inf)
    return declared or (math.inf if queued_s < _QUEUED_SHARE * total_s else None)


def pooling_cost(run: Run, host: Host | None) -> StepCost | None:
    """For a load that generates nothing: a further request in a step costs its prompts' tokens."""
    load = run.column(Request, "purpose") == Purpose.LOAD.value
    tokens = run.column(Outcome, "prompt_tokens")
    if not (load.any() and run.column(Request, "inputs")[load].all() and (tokens > 0).any()):
        return None
    devices = [not host.uses_accelerator] if host else [False, True]
    free = [cheapest_step_tokens(on_cpu=on_cpu) for on_cpu in devices]
    each = float(tokens[tokens > 0].mean())
    slopes = np.array([each / (each + one.value) for one in free])
    error = max(_SLOPE_ERROR, float(np.ptp(slopes)) / 2)
    return StepCost(1.0, 1.0, float(slopes.mean()), error, prior=free[0])
