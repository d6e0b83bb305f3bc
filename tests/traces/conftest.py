import json
from itertools import count

import pytest

from stallscope.run.trace_reader import read_trace_run
from stallscope.traces.importing import import_traces


@pytest.fixture
def imported(tmp_path):
    numbers = count()

    def read(*paths):
        out = tmp_path / f"run{next(numbers)}"
        import_traces(paths, out)
        return read_trace_run(out)

    return read


@pytest.fixture
def saved(tmp_path):
    """Saves bytes, text, or a list of events with the metadata beside them."""

    def save(content, name="trace.json", **metadata):
        if isinstance(content, list):
            content = json.dumps({"traceEvents": content, **metadata})
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def event():
    def make(cat="kernel", name="gemm", ts=10, dur=2, pid=0, tid=7, args=None):
        timed = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
        return timed | {"args": args or {}}

    return make
