"""A watched engine's timeline through one segment, from the best source that it has."""

from stallscope.run.reader import Run
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.sources.estimates import with_estimates
from stallscope.timeline.sources.gauges import gauge_timeline
from stallscope.timeline.sources.sequences import sequence_timeline
from stallscope.timeline.steps.probed import ProbedSteps


def watch_timeline(
    run: Run, metrics: Metrics, neighbours: GpuNeighbours
) -> tuple[GaugeTimeline, ProbedSteps | None, str | None]:
    """With why the recorded steps could not be used, if there are some and they could not."""
    built = sequence_timeline(run, metrics, neighbours)
    if isinstance(built, tuple):
        return *built, None
    return (
        with_estimates(gauge_timeline(run, metrics, neighbours), run.manifest.server, neighbours),
        None,
        built,
    )
