"""The replay against a plain one, and the whole analysis on traces that make no sense."""

import json
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import trace
from stallscope.timeline.trace.graph import START, Builder, Nodes, Window
from stallscope.whatif.graph.replay import Change, Replayer

SECONDS = st.integers(0, 8)
STEP = st.tuples(
    st.integers(0, 2), SECONDS, SECONDS, st.lists(st.tuples(st.integers(0), SECONDS), max_size=2)
)


def simulate(plan, work, cut=()):
    """Each step is in one of three chains, after a lag, and may wait for earlier steps."""
    times, last = [], {}
    for index, (chain, lag, _, links) in enumerate(plan):
        ready = [last[chain] + lag] if chain in last else [0]
        ready += [
            times[source % index] + delay
            for number, (source, delay) in enumerate(links)
            if index and (index, number) not in cut
        ]
        times.append(max(ready) + work[index])
        last[chain] = times[-1]
    return times


@given(st.lists(STEP, min_size=1, max_size=25), st.data())
def test_the_replay_equals_running_the_graph_again(plan, data):
    work = np.array([step[2] for step in plan], float)
    times, builder, node = np.array(simulate(plan, work)), Builder(), np.zeros(len(plan), np.int32)
    for chain in {step[0] for step in plan}:
        steps = [index for index, step in enumerate(plan) if step[0] == chain]
        lag, states = np.array([plan[i][1] for i in steps], float), np.zeros(len(steps), np.int8)
        slack = np.diff(times[steps], prepend=-np.inf) - lag - work[steps]
        node[steps] = builder.add(Nodes(times[steps], slack, lag, states, work[steps], states))
        builder.link(START, node[steps[:1]], times[steps[0]] - work[steps[0]])
    links = {
        (index, number): builder.link(
            node[source % index],
            node[[index]],
            times[index] - work[index] - delay - times[source % index],
            delay,
        )[0]
        for index, step in enumerate(plan)
        for number, (source, delay) in enumerate(step[3] if index else [])
    }
    saved = np.array([data.draw(st.integers(0, int(seconds))) for seconds in work], float)
    cut = [link for link in links if data.draw(st.booleans())]
    change = Change(((node, saved),), (), ((np.array([links[c] for c in cut], int), np.inf),))
    window = Window(range(len(plan) + 1), np.array([START]), node[-1:])
    replayer, wanted = Replayer(builder.finish(), [window]), simulate(plan, work - saved, cut)[-1]
    path = replayer.critical_path(change, 0)
    assert replayer.duration_s(Change()) == times[-1]
    assert replayer.duration_s(change) == wanted == path.lag_s.sum() + path.work_s.sum()


NAMES = {
    "kernel": ["gemm", "elementwise_kernel", "ncclDevKernel_AllReduce", "ncclDevKernel_SendRecv"],
    "gpu_memcpy": ["Memcpy DtoH (Device -> Pageable)", "Memcpy HtoD (Pinned -> Device)"],
    "cuda_runtime": [
        *("cudaLaunchKernel", "cudaGraphLaunch", "cudaMemcpyAsync", "cudaMemcpy"),
        *("cudaStreamSynchronize", "cudaEventSynchronize", "cudaStreamWaitEvent"),
    ],
    "cpu_op": ["aten::mm", "aten::item"],
    "user_annotation": [
        *("ProfilerStep#1", "gloo:all_reduce", "gloo:send", "gloo:recv", "enumerate(DataLoader)"),
        *("execute_context_0(0)_generation_1(1)", "execute_context_0(0)_generation_0(0)"),
        "step[EXTEND bs=1 toks=9]",
    ],
}
EVENT = st.tuples(
    st.sampled_from([(cat, name) for cat, names in NAMES.items() for name in names]),
    st.integers(0, 30),
    st.sampled_from([0, 1, 5, 100, 900, 2500]),
    st.integers(1, 2),
    st.integers(0, 6),
)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(st.lists(st.lists(EVENT, min_size=1, max_size=40), min_size=1, max_size=3))
def test_any_events_give_a_result_that_adds_up(ranks):
    with tempfile.TemporaryDirectory() as scratch:
        span_us = 0
        for rank, events in enumerate(ranks):
            rows = [
                {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": lane, "ts": 100 * ts}
                | {"dur": dur, "args": {"correlation": call, "stream": lane, "bytes": 10**call}}
                for (cat, name), ts, dur, lane, call in events
            ]
            Path(scratch, f"rank{rank}.json").write_text(json.dumps({"traceEvents": rows}))
            if on_gpu := [row for row in rows if row["cat"] in ("kernel", "gpu_memcpy")]:
                span_us += max(r["ts"] + r["dur"] for r in on_gpu) - min(r["ts"] for r in on_gpu)
        asked = ["faster=2", "no-sync", "graph", "fuse", "on-time:0", "prepare-first"]
        result = trace(scratch, out=Path(scratch, "run"), what_if=asked, device="H200")
    # A NaN would come back as null.
    assert msgspec.json.decode(msgspec.json.encode(result), type=type(result)) == result
    assert all(each.speedup >= 1 for each in result.what_if)
    assert sum(finding.lost_share for finding in result.findings) <= 1
    if result.step_ms:
        # Such events can contradict one another.
        assert result.replay_error < 0.02 or "contradict" in " ".join(result.warnings)
        idle_us = sum(idle.seconds for idle in result.idle) * 1e6
        assert idle_us + result.gpu_busy_us == pytest.approx(span_us, abs=0.1)
