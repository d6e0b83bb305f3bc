"""Notices that the engine whose pages were read is not the only one behind the URL."""

from dataclasses import replace

import msgspec
import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run
from stallscope.run.tables import Metric, Outcome, ThreadTime
from stallscope.signals.chunks import Streams
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, Level, Total, groups, row_times_s
from stallscope.units import counted

_COUNTED_SHARE = 0.9
# The share of the streaming time that must have more streams than the engine has slots.
_OVER_SLOTS_SHARE = 0.2
_MOST_REQUESTS, _LEAST_STEPS, _LEAST_PAIRS = 200, 12, 2
# How alike the moments are, within one stream's steps, at which the other's chunks come: from 0
# for any moment to 1 for always the same.
_IN_STEP, _APART = 0.95, 0.7
_APART_SHARE = 0.2
_REACH = 3
# A stream whose gaps change by less than this share shows that delivery adds no jitter.
_EVEN_GAPS = 0.08


def find_other_engines(run: Run, sent: Requests, streams: Streams, metrics: Metrics) -> str | None:
    """The evidence, as a clause."""
    if changes := metrics.server_changes():
        return (
            "/metrics answered for another server, or one that restarted, "
            f"{counted(changes, 'time')}"
        )
    share = counted_share(run, sent, metrics)
    if share is not None and share < _COUNTED_SHARE:
        return f"/metrics counted only {share:.0%} of the tokens that this run received"
    if share is not None or metrics.engines or len(run.tables[Step]):
        return None
    load = sent.answered_load()
    if (slots := run.manifest.server.slots) and _over_slots(load, slots):
        return f"more streams advanced at once than a server of {counted(slots, 'slot')} allows"
    if _out_of_step(load, streams):
        return "streams that ran at the same time did not advance in the same steps"
    return None


def counts_all(run: Run, sent: Requests, metrics: Metrics) -> bool:
    counted = counted_share(run, sent, metrics)
    return counted is not None and counted >= _COUNTED_SHARE


def counted_share(run: Run, sent: Requests, metrics: Metrics) -> float | None:
    """The least that any scrape had counted of our finished answers. None if none can tell."""
    counter = metrics.series.get(Signal.OUTPUT_TOKENS)
    counter = counter or metrics.series.get(Signal.DECODED_SEQUENCES)
    if counter is None:
        return None
    during = sent.ok & (sent.sent_s > counter.time_s[0])
    # A counter may leave out each first token or count a step of drafts as one, and a gateway may
    # count tokens with another tokenizer.
    chunks = (np.minimum(sent.tokens, sent.chunks) - sent.choices)[during]
    # The last scrape follows the load. An earlier one may race with a request's end.
    due_s = np.append(counter.asked_s[0], counter.asked_s[:-1])
    due_s[-1] = counter.asked_s[-1]
    # A request is counted when its stream ends, which may be some steps after its last text.
    ended = run.column(Outcome, "request")
    order = np.argsort(ended)
    ended_s = row_times_s(run, Outcome, "end_ns")[order[ended[order].searchsorted(sent.id[during])]]
    ours = Level.of_events(ended_s, chunks).at(due_s)
    return float((counter.increase() / ours.clip(min=1))[ours > 0].min()) if ours.any() else None


def as_seen_by_client(run: Run) -> Run:
    """Without what describes one engine of several. A probe's steps name their requests."""
    unused = (Metric,) if len(run.tables[Step]) else (Metric, ThreadTime)
    server = msgspec.structs.replace(run.manifest.server, slots=None)
    return replace(
        run,
        manifest=msgspec.structs.replace(run.manifest, server=server),
        tables=run.tables | {kind: run.tables[kind].slice(0, 0) for kind in unused},
    )


def _over_slots(load: Requests, slots: int) -> bool:
    streaming = Level.of_intervals(load.first_s, load.last_s)
    lengths_s, levels = np.diff(streaming.times), streaming.levels[:-1]
    return bool(lengths_s[levels > slots].sum() > _OVER_SLOTS_SHARE * lengths_s[levels > 0].sum())


def _out_of_step(load: Requests, streams: Streams) -> bool:
    """One engine sends every stream a chunk at the same point of each step."""
    load = load.where(load.choices == 1)
    ids = load.id[np.argsort(load.first_s)][:_MOST_REQUESTS]
    if len(ids) < 2:
        return False
    gaps = streams.all_gaps(ids, np.ones(len(ids)))
    chunks_s = {request: gaps.end_s[rows] for request, rows in groups(gaps.request).items()}
    in_order = [chunks_s[request] for request in ids.tolist() if request in chunks_s]
    # A round-robin gateway puts no two consecutive requests on one engine.
    neighbours = (
        pair for n in range(1, _REACH + 1) for pair in zip(in_order, in_order[n:], strict=False)
    )
    pairs = [pair for pair in (_alignment(*both) for both in neighbours) if pair]
    if not pairs:
        return False
    alike, unevenness = np.transpose(pairs)
    # A network with jitter leaves no pair in step, and no stream even.
    steady = (alike >= _IN_STEP).any() or np.median(unevenness) <= _EVEN_GAPS
    return bool(steady and (alike < _APART).sum() >= max(_LEAST_PAIRS, _APART_SHARE * len(pairs)))


def _alignment(first_s: Floats, second_s: Floats) -> tuple[float, float] | None:
    """With how uneven the first stream's gaps are. None if the two hardly overlap."""
    within_s = second_s[(second_s > first_s[0]) & (second_s < first_s[-1])]
    gaps_s = np.diff(first_s)
    if min(len(within_s), len(gaps_s)) < _LEAST_STEPS or np.quantile(gaps_s, 0.1) <= 0:
        return None
    steps = Total(first_s, np.arange(len(first_s), dtype=float)).at(within_s)
    alike = abs(np.exp(2j * np.pi * steps).mean())
    return float(alike), float(np.median(np.abs(np.diff(gaps_s))) / np.median(gaps_s))
