"""The engine's steps as the client's streams show them.

Tokens of one step do not arrive together, so steps are not cut out one by one. Each stream is
taken to advance evenly between two chunks, and the engine at the mean pace of its streams.
"""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.chunks import Gaps
from stallscope.signals.series import Floats, Level, Total, ratio

_SHORTEST_GAP_S = 1e-5
_SLICE_S = 0.05


@dataclass(frozen=True)
class Progress:
    streams: Level
    steps: Total
    tokens: Total

    def per_slice(self, edges: Floats) -> tuple[Floats, Floats]:
        """The steps in each slice, and the mean number of our streams in them."""
        steps = self.steps.per_slice(edges)
        return steps, ratio(self.tokens.per_slice(edges), steps)


def track_progress(gaps: Gaps) -> Progress:
    # Chunks that came in one read have one time; their tokens were made before it.
    start_s = np.minimum(gaps.start_s, gaps.end_s - _SHORTEST_GAP_S)
    streams = Level.of_intervals(start_s, gaps.end_s)
    rate = Level.of_intervals(start_s, gaps.end_s, gaps.tokens / (gaps.end_s - start_s))
    return Progress(
        streams=streams,
        steps=Level(rate.times, ratio(rate.levels, streams.levels)).integral(),
        tokens=rate.integral(),
    )


def cut_slices(progress: Progress, events_s: Floats) -> Floats:
    """Edges at every event and, between them, at chunks some 50 ms apart.

    That is long enough to average out delivery jitter. A longer silence is a slice of its own.
    """
    times = progress.streams.times
    silent = np.diff(times) > _SLICE_S
    opens_window = np.diff(times // _SLICE_S, prepend=-1) > 0
    return np.unique(np.concatenate([events_s, times[opens_window], times[:-1][silent]]))
