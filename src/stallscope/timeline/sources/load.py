"""An engine's timeline under a load, from the best source that the run has."""

from dataclasses import replace

from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run
from stallscope.signals.chunks import Streams
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.timeline.delivery import find_buffering
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.sources.estimates import with_estimates
from stallscope.timeline.sources.probe import probed_timeline
from stallscope.timeline.sources.tokens import infer_timeline
from stallscope.timeline.steps.probed import ProbedSteps


def load_timeline(
    run: Run, sent: Requests, streams: Streams, metrics: Metrics, neighbours: GpuNeighbours
) -> tuple[RequestTimeline, ProbedSteps | None, str | None]:
    """With why the recorded steps could not be used, if there are some and they could not."""
    built = probed_timeline(run, sent, neighbours) if len(run.tables[Step]) else None
    if not isinstance(built, tuple):
        timeline = infer_timeline(run, sent, streams, metrics)
        return with_estimates(timeline, run.manifest.server, neighbours), None, built
    timeline, probed = built
    held_s = find_buffering(run, timeline.requests, streams, metrics, timeline.times.first_s)
    return replace(timeline, buffered_s=held_s), probed, None
