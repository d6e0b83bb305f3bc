"""An engine's timeline under a load, from the best source that the run has."""

from dataclasses import replace

import numpy as np

from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run
from stallscope.signals.chunks import Streams
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import ratio
from stallscope.timeline.costs.booking import with_outside_loss
from stallscope.timeline.delivery import find_buffering, find_lag
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.sources.estimates import with_estimates
from stallscope.timeline.sources.probe import probed_timeline
from stallscope.timeline.sources.tokens import infer_timeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.probed import ProbedSteps, read_records


def has_request_steps(run: Run, load: Requests) -> bool:
    """Whether the probe timed each request's tokens in the one engine."""
    if run.engines or load.inputs.any() or not len(run.tables[Step]):
        return False
    return not isinstance(read_records(run, load), str)


def load_timeline(
    run: Run, sent: Requests, streams: Streams, metrics: Metrics, neighbours: GpuNeighbours
) -> tuple[RequestTimeline, ProbedSteps | None, str | None]:
    """With why the recorded steps could not be used, if there are some and they could not."""
    built = probed_timeline(run, sent, neighbours) if len(run.tables[Step]) else None
    if not isinstance(built, tuple):
        timeline = infer_timeline(run, sent, streams, metrics)
        if (timeline.times.left_s < timeline.requests.last_s).any():
            timeline = _with_lag(timeline)
        return with_estimates(timeline, run.manifest.server, neighbours), None, built
    timeline, probed = built
    if not timeline.requests.show_steps:
        return timeline, probed, None
    held_s = find_buffering(run, timeline.requests, streams, metrics, timeline.times.first_s)
    timeline = replace(timeline, buffered_s=held_s)
    requests, times = timeline.requests, timeline.times
    left_s = times.left_s + sum(out_s for _, out_s in times.frontend_s.values())
    lags = not held_s.any() and find_lag(run, requests, streams, metrics, left_s).any()
    return _with_lag(timeline) if lags else timeline, probed, None


def _with_lag(timeline: RequestTimeline) -> RequestTimeline:
    """The way out that the API server does not account for. A first token lags as the others do."""
    requests = timeline.requests
    inbound_s = (timeline.admission.arrived_s - requests.sent_s).sum()
    share_in = float(ratio(2 * np.nansum(requests.tpot_s), inbound_s))
    return with_outside_loss(timeline, State.DELIVERY, [State.TRANSIT], (share_in, 1.0))
