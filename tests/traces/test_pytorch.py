import json

import pytest

from stallscope.errors import InputError
from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_tables import (
    HostSpan,
    Matmul,
    Message,
    SpanKind,
    TracedDevice,
    TracedProcess,
)


@pytest.mark.parametrize(
    ("ts", "start_ns"),
    [
        ("7361465329156.457", 7361465329156457),
        ('"7361465329156.457"', 7361465329156457),
        ("1682725898082228", 1682725898082228000),
        ("1712867402305721.123", 1712867402305721123),
        ('"1712867402305721.123"', 1712867402305721123),
        ("-1.5e1", -15000),
    ],
)
def test_times_are_exact(imported, saved, ts, start_ns):
    text = f'[{{"ph": "X", "cat": "KERNEL", "name": "k", "ts": {ts}, "dur": "1.001"}}]'
    [kernel] = imported(saved(text)).rows(Kernel)
    assert (kernel.start_ns, kernel.end_ns) == (start_ns, start_ns + 1001)


def test_metadata_after_the_events_counts_and_only_what_is_listed_is_kept(imported, saved, event):
    gpu = {"name": "H100", "computeMajor": 9, "computeMinor": 0, "numSms": 132}
    trace = saved(
        [event(args={"device": 1, "stream": 3, "correlation": 5, "token": "hf_secret"})],
        baseTimeNanoseconds=10**18,
        deviceProperties=[gpu | {"id": 0}, gpu | {"id": 1}],
        distributedInfo={"rank": 2, "world_size": 4},
        environment="hf_secret",
    )
    run = imported(trace)
    assert run.rows(Kernel) == [Kernel(0, "gemm", 1, 3, 5, 10**18 + 10_000, 10**18 + 12_000)]
    assert run.manifest.processes == (
        TracedProcess(0, 2, 4, (TracedDevice(1, "H100", "9.0", 132),)),
    )
    assert not any(b"hf_secret" in file.read_bytes() for file in trace.parent.glob("run0/*"))


def test_metadata_that_is_not_json_spoils_nothing(imported, saved, event):
    text = '{"note": my run, "distributedInfo": {"rank": 3}, "traceEvents": [%s], "at": "C:\\x"}'
    run = imported(saved(text % json.dumps(event())))
    assert (run.manifest.processes[0].rank, run.manifest.files[0].cut_short) == (3, False)


def test_host_events_get_their_kind_and_a_plain_name(imported, saved, event):
    run = imported(
        saved(
            [
                event("cuda_driver", "cuMemcpyHtoDAsync_v2_ptsz", args={"correlation": 4}),
                event("Operator", "aten::add", tid="7"),
                event("Operator", "ProfilerStep#3"),
                event("user_annotation", "decode"),
                event("python_function", "<method item of Tensor object at 0x7f3a>", dur=20),
                event("python_function", "brief", dur=19.9),
                event("overhead", "Buffer Flush", pid=-1, tid=0),
                event("gpu_user_annotation"),
                event("cuda_sync"),
                {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": 4, "ts": 1},
            ]
        )
    )
    assert {(s.kind, s.name, s.thread, s.correlation) for s in run.rows(HostSpan)} == {
        (SpanKind.CALL, "cuMemcpyHtoDAsync", 0, 4),
        (SpanKind.OPERATOR, "aten::add", 0, -1),
        (SpanKind.ANNOTATION, "ProfilerStep#3", 0, -1),
        (SpanKind.ANNOTATION, "decode", 0, -1),
        (SpanKind.PYTHON, "<method item of Tensor object>", 0, -1),
        (SpanKind.OVERHEAD, "Buffer Flush", 1, -1),
    }
    [file] = run.manifest.files
    assert (run.rows(Kernel), file.with_stacks, file.skipped_events) == ([], True, 0)


def test_copies_are_spelled_alike_and_tracks_stand_in_for_arguments(imported, saved, event):
    events = [
        event("gpu_memcpy", "CopyDeviceToHost", pid=2, tid="stream 9"),
        event("Memset", "FillBuffer", args={"bytes": 8}),
    ]
    assert [
        (k.name, k.device, k.stream, k.copied_bytes) for k in imported(saved(events)).rows(Kernel)
    ] == [
        ("Memcpy DtoH (Device -> Host)", 2, 9, 0),
        ("Memset (Device)", 0, 7, 8),
    ]


def test_calls_under_a_pthread_id_join_their_operators_thread(imported, saved, event):
    events = [event("cpu_op", "forward", ts, 5, tid=1) for ts in (0, 10, 20)]
    events += [event("cpu_op", "backward", ts, 5, tid=2) for ts in (30, 40)]
    events += [event("cuda_runtime", "forward", ts, 1, tid=1401) for ts in (1, 11, 27)]
    events += [event("cuda_runtime", "backward", ts, 1, tid=1402) for ts in (31, 41)]
    events += [event("cuda_runtime", "watchdog", ts, 1, tid=1403) for ts in (2, 17, 50)]
    pairs = {(span.name, span.thread) for span in imported(saved(events)).rows(HostSpan)}
    assert len(pairs) == len({thread for _, thread in pairs}) == 3


@pytest.mark.parametrize(
    ("name", "shapes", "kind", "size"),
    [
        ("aten::mm", [[2, 3], [3, 4]], "float", (1, 2, 3, 4, 4)),
        ("aten::addmm", [[4], [2, 3], [3, 4], [], []], "c10::BFloat16", (1, 2, 3, 4, 2)),
        ("aten::baddbmm", [[1], [5, 2, 3], [5, 3, 4]], "double", (5, 2, 3, 4, 8)),
        ("aten::_scaled_mm", [[2, 3], [3, 4], []], "c10::Float8_e4m3fn", (1, 2, 3, 4, 1)),
        ("aten::_scaled_mm", [[2, 3], [3, 4]], "c10::Float4_e2m1fn_x2", (1, 2, 6, 4, 0.5)),
        ("aten::bmm", [[], []], "float", None),
        ("aten::mm", [[2, 3], [3, 4]], "new", None),
        ("aten::mm", "?", "float", None),
    ],
)
def test_a_product_has_its_recorded_size(imported, saved, event, name, shapes, kind, size):
    args = {"Input Dims": shapes, "Input type": [kind] * len(shapes)}
    run = imported(saved([event("cpu_op", name, args=args)]))
    assert run.rows(Matmul) == ([Matmul(0, 0, 10_000, 12_000, *size)] if size else [])


def test_messages_come_from_kernels_and_from_gloo(imported, saved, event):
    send = {"Collective name": "send", "In msg nelems": 6, "Out msg nelems": 0, "dtype": "Long"}
    send |= {"Group size": 2, "Process Group Ranks": "[0, 1]", "Dst Rank": 1}
    shapes = {"Input Dims": [[3, 5]], "Input type": ["float"]}
    events = [
        event(args=send),
        event("user_annotation", "gloo:all_reduce", 20, args=shapes),
        event("user_annotation", "gloo:recv", 30),
    ]
    assert imported(saved(events)).rows(Message) == [
        Message(0, 10_000, "send", "[0, 1]", 2, 48, 1),
        Message(0, 20_000, "all_reduce", "", size_bytes=60),
        Message(0, 30_000, "recv", ""),
    ]


def test_a_merged_trace_has_a_process_for_each_rank(imported, saved, event):
    events = [
        event(pid="[TP01-PP00] 1"),
        event("cpu_op", pid="[TP01-PP00] 400"),
        event(pid="[TP00-PP01] 2"),
    ]
    run = imported(saved(events, distributedInfo={"rank": 0, "world_size": 4}))
    assert [(each.rank, each.devices) for each in run.manifest.processes] == [
        (1, (TracedDevice(1),)),
        (2, (TracedDevice(2),)),
    ]
    assert (run.column(Kernel, "pid").tolist(), run.rows(HostSpan)[0].pid) == ([0, 1], 0)


def test_events_that_cannot_be_true_are_counted(imported, saved, event):
    bad = [event(ts=1e30), event(ts=2**70), event(dur=-1), event(dur=None), event(name="")]
    run = imported(saved([event(), *bad]))
    assert (len(run.rows(Kernel)), run.manifest.files[0].skipped_events) == (1, 5)
    with pytest.raises(InputError, match="5 were skipped"):
        imported(saved(bad))
