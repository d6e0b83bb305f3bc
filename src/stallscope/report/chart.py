"""The page's timeline, as a Plotly figure: panels above one another on one time axis."""

from stallscope.analysis.budget import Phase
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
    "stolen": "#7a5c99",
    "unexplained": "#999999",
}
_LINE_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_PANEL_PX = 150
_GAP_PX = 34


def timeline_figure(overview: Overview) -> Json:
    panels = {
        "Requests": _request_bars(overview),
        "Longest gap, ms": [
            _line(overview, "between chunks", overview.longest_gap_ms, 0)
            | {"mode": "markers", "marker": {"size": 4}}
        ],
        "Engine time, %": [
            _area(overview, name, values) for name, values in overview.activity.items()
        ],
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
