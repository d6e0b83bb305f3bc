"""Each latency of each stage, as the values at a few hundred ranks."""

from collections.abc import Iterator

import msgspec
import numpy as np

from stallscope.signals.chunks import Streams
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, groups

_RANKS = 100


class Distribution(msgspec.Struct, frozen=True):
    """`shares[i]` of the samples are at most `values_ms[i]`. The last is the largest."""

    metric: str
    stage: int
    values_ms: list[float]
    shares: list[float]


def distributions(load: Requests, streams: Streams) -> Iterator[Distribution]:
    served = load.where(load.ok)
    for stage, rows in groups(served.stage).items():
        gaps_s = [gaps.length_s for gaps in streams.gaps(served.id[rows])]
        samples_s = {
            "ttft_ms": (served.first_s - served.scheduled_s)[rows],
            "tpot_ms": served.tpot_s[rows],
            "e2e_ms": (served.last_s - served.scheduled_s)[rows],
            "chunk_gap_ms": np.concatenate([np.zeros(0), *gaps_s]),
        }
        for metric, values_s in samples_s.items():
            if len(known_s := values_s[~np.isnan(values_s)]) > 1:
                yield Distribution(metric, stage, *_ranked(1000 * known_s))


def _ranked(values_ms: Floats) -> tuple[list[float], list[float]]:
    count = len(values_ms)
    tail = count + 1 - np.geomspace(1, count, _RANKS // 2).round()
    ranks = np.union1d(np.linspace(1, count, _RANKS).round(), tail).astype(int)
    return np.sort(values_ms)[ranks - 1].tolist(), (ranks / count).tolist()
