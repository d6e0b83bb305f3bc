"""The page's timeline, as a Plotly figure: panels above one another on one time axis."""

from collections.abc import Sequence

import numpy as np

from stallscope.analysis.budget import Phase
from stallscope.analysis.inside.seconds import BUSY_PARTS, DeviceSecond
from stallscope.analysis.overview import Overview

Json = dict[str, object]

# From Okabe and Ito's palette, which stays apart without colour vision.
COLOURS = {
    "client": "#000000",
    "unsent": "#000000",
    "outside": "#cc79a7",
    "transit": "#cc79a7",
    "queue": "#e69f00",
    "prefill": "#56b4e9",
    "decode": "#0072b2",
    "computing": "#0072b2",
    "long-prefill": "#009e73",
    "other-prefill": "#009e73",
    "others-prefill": "#009e73",
    "others-decode": "#a6d8c8",
    "throttled": "#d55e00",
    "cpu-wait": "#e69f00",
    "own-threads": "#f0e442",
    "oversubscribed": "#b8ab00",
    "paused": "#444444",
    "paging": "#a50f15",
    "storage": "#fb6a4a",
    "remote-memory": "#6a51a3",
    "memory-bus": "#9e9ac8",
    "rereading": "#66c2a5",
    "speculating": "#e78ac3",
    "capped": "#b35806",
    "buffered": "#d4b9da",
    "stolen": "#7a5c99",
    "unexplained": "#999999",
    "preempted": "#8c510a",
    "recomputing": "#bf812d",
    "frontend": "#882255",
    "host-work": "#c9d6e3",
    "heavy-sampling": "#aa4499",
    "sampling": "#aa4499",
    "gc": "#332288",
    "compiling": "#117733",
    "launching": "#ddcc77",
    "host-sync": "#cc6677",
    "gpu-shared": "#661100",
    "other_processes": "#661100",
    "gpu-throttled": "#ee8866",
    "slow-kernel": "#b2182b",
    "observer": "#555555",
    "copies": "#44aa99",
    "rank_wait": "#999933",
    "no-requests": "#f2f2f2",
}
_LINE_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_PANEL_PX = 150
_GAP_PX = 34


def timeline_figure(overview: Overview, seconds: Sequence[DeviceSecond]) -> Json:
    panels = {
        "Requests": _request_bars(overview),
        "Longest gap, ms": [
            _line(overview, "between chunks", overview.longest_gap_ms, 0)
            | {"mode": "markers", "marker": {"size": 4}}
        ],
        "Engine time, %": [
            _area(overview, name, values) for name, values in overview.activity.items()
        ],
        "Device time, %": _device_bars(seconds),
        "Engine requests": _lines(overview, overview.engine),
        "Host, %": _lines(overview, overview.host),
    }
    panels = {title: traces for title, traces in panels.items() if traces}
    height = len(panels) * (_PANEL_PX + _GAP_PX)
    layout: Json = {
        "height": height + 60,
        "margin": {"l": 60, "r": 10, "t": 20, "b": 40},
        "barmode": "overlay",
        "hovermode": "closest",
        "xaxis": {"title": {"text": "Seconds"}, "anchor": f"y{len(panels)}", "rangemode": "tozero"},
    }
    requests = sorted({span.request for span in overview.spans})
    request_axis = {
        "autorange": "reversed",
        "type": "category",
        "categoryarray": requests,
        "nticks": 8,
    }
    data: list[Json] = []
    for number, (title, traces) in enumerate(panels.items()):
        suffix = str(number + 1) if number else ""
        top = 1 - number * (_PANEL_PX + _GAP_PX) / height
        layout[f"yaxis{suffix}"] = {
            "title": {"text": title},
            "domain": [max(top - _PANEL_PX / height, 0), top],
            **({"rangemode": "tozero"} if number else request_axis),
        }
        layout[f"legend{suffix}"] = {"y": top, "yanchor": "top", "font": {"size": 11}}
        shared = {"yaxis": f"y{suffix}", "legend": f"legend{suffix}", "showlegend": True}
        data += [trace | shared for trace in traces]
    return {"data": data, "layout": layout}


def _request_bars(overview: Overview) -> list[Json]:
    by_phase = {phase: [span for span in overview.spans if span.phase is phase] for phase in Phase}
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase.value,
            "y": [span.request for span in spans],
            "base": [span.start_s for span in spans],
            "x": [round(span.end_s - span.start_s, 4) for span in spans],
            "marker": {"color": COLOURS[phase]},
        }
        for phase, spans in by_phase.items()
        if spans
    ]


def _device_bars(seconds: Sequence[DeviceSecond]) -> list[Json]:
    """Stacked by hand, since the request bars need the figure's bars overlaid."""
    reasons = dict.fromkeys(reason for second in seconds for reason in second.idle)
    parts = [(name, name, [getattr(s, name) for s in seconds]) for name in BUSY_PARTS]
    parts += [(f"idle: {r}", r, [s.idle.get(r, 0.0) for s in seconds]) for r in reasons]
    middles_s, below = [s.start_s + s.length_s / 2 for s in seconds], np.zeros(len(seconds))
    traces: list[Json] = []
    for name, colour, shares in parts:
        if any(shares):
            percent = np.round(shares, 4) * 100
            place = {"x": middles_s, "width": [s.length_s for s in seconds], "base": below.tolist()}
            style = {"type": "bar", "name": name, "marker": {"color": COLOURS[colour]}}
            traces.append({"y": percent.tolist(), **place, **style})
            below = below + percent
    if counted := [100 * s.utilization for s in seconds if s.utilization is not None]:
        line = {"name": "utilization.gpu", "mode": "lines+markers", "line": {"color": "#000000"}}
        traces.append({"x": middles_s, "y": counted, **line})
    return traces


def _area(overview: Overview, name: str, values: list[float]) -> Json:
    style = {
        "stackgroup": "engine",
        "fillcolor": COLOURS[name],
        "line": {"width": 0, "shape": "hvh"},
    }
    return {"x": overview.times_s, "y": values, "name": name, "mode": "lines", **style}


def _lines(overview: Overview, series: dict[str, list[float]]) -> list[Json]:
    return [
        _line(overview, name, values, index) for index, (name, values) in enumerate(series.items())
    ]


def _line(overview: Overview, name: str, values: object, index: int) -> Json:
    line = {"color": _LINE_COLOURS[index], "width": 1.5, "shape": "hvh"}
    return {"x": overview.times_s, "y": values, "name": name, "mode": "lines", "line": line}
