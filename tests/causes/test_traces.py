"""`trace` on real recordings. It is given one run, never its name or the truth."""

import json
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from misses import assert_gains, first_gain
from stallscope import analyse, trace
from stallscope.diagnosis.trace.analysis import DiagnosedTrace
from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_options import TraceOptions
from stallscope.run.trace_reader import read_trace_run
from stallscope.run.trace_tables import HostSpan, Message, SpanKind
from support import cases_in, causes, recordings, sample, unpack, warns

CASES = [
    f"{name.removeprefix('programs-')}/{program}"
    for name in recordings("programs-*")
    for program in cases_in(name)
]
# What is found where the injected cause does not come first.
MISSED_CAUSES = {
    "h200/poor_tiles": [],
    "h200-larger/poor_tiles": [],
    "h200-larger/tiny_graph": ["small-kernels"],
    "h200-smaller/large_messages": [],
    "h200-smaller/poor_tiles": [],
}
FOUND_AFTER_THE_FIX = {
    "cpu/starving_loader": ["input-stall"],
    "h200-larger/tiny_graph": ["small-kernels"],
    "h200-nccl/large_messages": ["host-sync"],
    "h200-nccl/late_rank": ["host-sync", "rank-straggler"],
    "h200-smaller/tiny_graph": ["small-kernels"],
}
MISSED_GAINS = {
    "cpu/large_messages": 0.769,
    "h200/eager_launches": 0.821,
    "h200/poor_tiles": None,
    "h200/poor_tiles, counted": 0.157,
    "h200-larger/blocking_copy": 1.257,
    "h200-larger/copied_weights": 1.434,
    "h200-larger/eager_launches": 1.154,
    "h200-larger/large_messages": 0.810,
    "h200-larger/poor_tiles": None,
    "h200-nccl/late_rank": 1.180,
    "h200-smaller/blocking_copy": 1.763,
    "h200-smaller/large_messages": None,
    "h200-smaller/poor_tiles": None,
    "h200-smaller/tiny_graph": 0.703,
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folders = {}

    def folder(name):
        if name not in folders:
            folders[name] = unpack(name, tmp_path_factory.mktemp(name))
        return folders[name]

    return folder


@pytest.fixture
def lab(recorded):
    return recorded("programs-h200")


def examined(path, edit=lambda run: None, **question):
    run = read_trace_run(path)
    edit(run)
    manifest = msgspec.structs.replace(run.manifest, question=TraceOptions(**question))
    return DiagnosedTrace(replace(run, manifest=manifest) if question else run, "run").result


def truth(folder, program):
    return json.loads((folder / "truth.json").read_text())[program]


def gains(result):
    return {each.changes: each.speedup for each in result.what_if}


def without_annotations(run):
    kept = run.column(HostSpan, "kind") != SpanKind.ANNOTATION
    run.tables[HostSpan] = run.tables[HostSpan].filter(kept)


def shift(run, table, by_ns):
    for name in {"start_ns", "end_ns"} & set(run.tables[table].column_names):
        place, moved = run.tables[table].column_names.index(name), run.column(table, name) + by_ns
        run.tables[table] = run.tables[table].set_column(place, name, pa.array(moved))


def stored(recorded, case):
    """The folder of a case's traces, and its truth."""
    recording, program = case.split("/")
    folder = recorded(f"programs-{recording}")
    return folder / program, truth(folder, program)


@pytest.mark.parametrize("case", CASES)
def test_the_cause_comes_first_and_is_gone_from_the_fixed_trace(recorded, case):
    folder, known = stored(recorded, case)
    faulty, fixed = (examined(folder / variant) for variant in ("faulty", "fixed"))
    if case in MISSED_CAUSES:
        assert causes(faulty) == MISSED_CAUSES[case]
    else:
        assert causes(faulty)[:1] == [known["cause"]]
    assert causes(fixed) == FOUND_AFTER_THE_FIX.get(case, [])
    assert faulty.replay_error < 0.02 and faulty.unexplained_share < 0.1
    timed_s = faulty.step_ms / 1000 * (faulty.steps - 1)
    # The path is that of the first rank, and the step's time the mean of all.
    tolerance = 0.1 if faulty.ranks else 0.01
    assert sum(line.seconds for line in faulty.budget) == pytest.approx(timed_s, rel=tolerance)


def test_the_predicted_gains_are_near_the_measured_ones(recorded):
    def compared(case, path=None):
        folder, known = stored(recorded, case)
        measured = known["step_ms"]["faulty"] / known["step_ms"]["fixed"]
        return first_gain(examined(path or folder / "faulty")), measured

    found = {case: compared(case) for case in CASES}
    for path in recorded("traces-h200").glob("*-counted"):
        case = "h200/" + path.name.removesuffix("-counted").replace("-", "_")
        found[f"{case}, counted"] = compared(case, path)
    assert_gains(found, within=0.15, misses=MISSED_GAINS)


def test_moving_the_copy_alone_gains_nothing_and_its_long_call_is_no_transfer(lab):
    faulty, fixed = (examined(lab / "blocking_copy" / variant) for variant in ("faulty", "fixed"))
    assert gains(faulty)["no-sync",] < 1.05 < 3 < faulty.findings[0].predicted_speedup
    assert "aten::to" in faulty.findings[0].culprit
    # Its cudaMemcpyAsync lasts for most of each step.
    copies_s = sum(line.seconds for line in fixed.budget if line.state == "copies")
    assert copies_s < 0.02 * sum(line.seconds for line in fixed.budget)


def test_two_fixes_together_gain_more_than_each(lab):
    step_ms = truth(lab, "early_receive")["step_ms"]
    what_if = gains(examined(lab / "early_receive/faulty", what_ifs=("prepare-first", "faster=2")))
    changes = {"fixed": ("prepare-first",), "faster": ("faster=2",)}
    for variant, names in (changes | {"both": ("prepare-first", "faster=2")}).items():
        assert what_if[names] == pytest.approx(step_ms["faulty"] / step_ms[variant], rel=0.05)
    assert what_if["prepare-first", "faster=2"] > 1.1 * np.prod(
        [what_if[n] for n in changes.values()]
    )


@pytest.mark.parametrize(
    ("program", "asked", "least", "most"),
    [
        ("read_back", "no-sync:ITEM", 1.5, 1.9),
        ("late_rank", "on-time:1", 2, 2.4),
        ("late_rank", "on-time:0", 1, 1.02),
        ("small_kernels", "fuse:elementwise|reduce", 1.6, 2.2),
        ("pinned_reads", "faster:gather=2", 1.3, 1.4),
        ("eager_launches", "faster=10", 1, 1.02),
    ],
)
def test_a_users_change_is_replayed(lab, program, asked, least, most):
    assert least <= gains(examined(lab / program / "faulty", what_ifs=(asked,)))[asked,] <= most


@pytest.mark.parametrize("recording", ["h200", "h200-nccl"])
@pytest.mark.parametrize("apart_ms", [0, 37])
def test_a_collective_is_split_whatever_the_ranks_clocks(recorded, recording, apart_ms):
    def move_second_rank(run):
        for table in (Kernel, HostSpan, Message):
            shift(run, table, run.column(table, "pid").astype(int) * apart_ms * 10**6)

    result = examined(recorded(f"programs-{recording}") / "late_rank/faulty", move_second_rank)
    early, late = result.ranks
    assert (result.findings[0].cause, result.findings[0].culprit) == ("rank-straggler", "rank 1")
    assert "host code" in result.findings[0].evidence
    # It was given 8 ms more to do in each of 8 steps.
    assert early.waiting_s == pytest.approx(0.064, rel=0.1) and late.waiting_s < 0.001
    assert early.moving_s == pytest.approx(late.moving_s) and late.came_last == 8


@pytest.mark.parametrize("program", ["blocking_copy", "read_back", "eager_launches"])
@pytest.mark.parametrize("edit", [-300, 100, without_annotations])
def test_a_skewed_device_clock_or_no_annotations_change_little(lab, program, edit):
    path = lab / program / "faulty"
    changed = examined(
        path, edit if callable(edit) else lambda run: shift(run, Kernel, edit * 1000)
    )
    plain = examined(path)
    assert (causes(changed), changed.steps) == (causes(plain), 8)
    assert changed.joint_speedup == pytest.approx(plain.joint_speedup, rel=0.1)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("read_back", "host-sync"),
        ("starving_loader", "input"),
        ("late_rank", "host-work"),
        ("early_receive", "other-rank"),
    ],
)
def test_idle_gaps_have_their_reason(lab, program, reason):
    assert examined(lab / program / "faulty").idle[0].reason == reason


@pytest.mark.parametrize("edit", [lambda run: None, without_annotations])
def test_graph_decode_is_launch_bound_only_with_an_idle_gpu(recorded, edit):
    large, small = (examined(recorded("traces-h200") / n, edit) for n in ("8b-graph", "0.5b-graph"))
    assert causes(large) == [] and large.limit.kind in ("memory-bandwidth", "gpu")
    assert causes(small) == ["launch-bound"] and "runs in a graph" in small.findings[0].evidence


def test_steps_layers_and_floors_of_vllm(recorded):
    large, eager = (examined(recorded("traces-h200") / n) for n in ("8b-graph", "0.5b-eager"))
    assert [(p.phase, p.count, p.in_graphs) for p in large.phases] == [
        ("prefill", 1, 0),
        ("decode", 23, 23),
    ]
    assert [result.layers[-1].count for result in (large, eager)] == [36, 24]
    assert large.limit.kind == "memory-bandwidth" and "floor of 3.15 ms" in large.limit.evidence
    first = large.critical_kernels[0]
    assert first.floor_from == "model" and 1 < first.total_us / first.floor_us < 2
    assert causes(eager) == ["launch-bound"]


def test_a_slow_kernel_is_named_only_once_its_floor_is_known(recorded, lab):
    alone, counted = map(
        examined, (lab / "poor_tiles/faulty", recorded("traces-h200") / "poor-tiles-counted")
    )
    assert causes(alone) == [] and "_product takes 96%" in alone.verdict
    assert (causes(counted), counted.findings[0].culprit) == (["slow-kernel"], "_product")
    assert counted.top_kernels[0].floor_from == "counters"


def test_counters_settle_that_a_kernel_reads_the_host(recorded, lab):
    guessed = examined(lab / "pinned_reads/faulty").findings[0]
    counted = examined(recorded("traces-h200") / "pinned-reads-counted").findings[0]
    assert "most likely" in guessed.evidence and "most likely" not in counted.evidence
    assert counted.cause == "transfer-bound"


def test_two_traces_are_compared(lab, tmp_path):
    shutil.copytree(lab / "small_kernels/fixed", tmp_path / "now")
    shutil.copytree(lab / "small_kernels/faulty", tmp_path / "now/against")
    diff, step_ms = analyse(tmp_path / "now").diff, truth(lab, "small_kernels")["step_ms"]
    assert diff.speedup == pytest.approx(step_ms["faulty"] / step_ms["fixed"], rel=0.05)
    assert (diff.causes_gone, diff.causes_new) == (("small-kernels",), ())
    assert {shift.name for shift in diff.kernels if not shift.before_us} == {"_gate", "_scale"}


def test_a_profile_is_beside_the_headline_and_not_in_it(recorded):
    diagnosis = analyse(run := recorded("profiled-h200-0.5b"))
    profile = diagnosis.profile
    assert diagnosis.stages[0].tpot_ms.mean == pytest.approx(profile.tpot_ms, rel=0.05)
    assert profile.slowdown == pytest.approx(1.93, abs=0.01)
    assert causes(profile.trace) == ["launch-bound"]
    assert "Profiling took TPOT" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "found", "limit"),
    [
        ("vllm-0.26.0-gpu/eager-c1.pt.trace.json", ["launch-bound"], "host-work"),
        ("vllm-0.26.0-gpu/gpt-oss-c1.pt.trace.json", [], "gpu"),
        ("public-traces/rocm-vllm-graph-decode.json.gz", [], "gpu"),
        ("public-traces/nsight-2gpu.sqlite.xz", ["transfer-bound"], "gpu"),
    ],
)
def test_the_samples_verdicts(name, found, limit):
    result = trace(sample(name), html=False)
    assert (causes(result), result.limit.kind) == (found, limit)


def test_ranks_that_lost_events_get_no_confident_cause():
    result = trace(sorted(sample("public-traces").glob("nccl-rank*")), html=False)
    assert causes(result) == [] and warns(result, "unexplained")
    assert result.kernels == 1154 + 1104 and result.ranks[0].waiting_s > 0.03


@pytest.mark.parametrize("folder", ["public-traces", "vllm-0.26.0-gpu"])
def test_the_samples_totals(folder):
    for name, wanted in json.loads(sample(f"{folder}/expected.json").read_text()).items():
        result = trace(sample(f"{folder}/{name}"), html=False)
        top = [(kernel.name, kernel.total_us) for kernel in result.top_kernels] or [(None, 0)]
        assert result.kernels == wanted["kernels"]
        assert result.gpu_busy_us == pytest.approx(wanted["gpu_busy_us"], abs=0.01)
        assert top[0] == (wanted["top_kernel"], pytest.approx(wanted["top_kernel_us"], abs=0.01))
