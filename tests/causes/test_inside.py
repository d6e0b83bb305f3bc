"""What the probe's real recordings must show beyond the first cause."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from stallscope import analyse
from stallscope.diagnosis.engine.device_time import BUSY_PARTS
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.run.probe_tables import PROBE_TABLES, BatchMember, Execution, Sequence, Step
from stallscope.run.reader import read_run
from stallscope.run.tables import Gpu, GpuCounters, GpuProcess
from support import RECORDINGS, causes, checked, stallscope, unpack

PROBED = sorted(file.name.removesuffix(".tar.xz") for file in RECORDINGS.glob("h100-*.tar.xz"))


@pytest.fixture
def recorded(tmp_path):
    return lambda name: read_run(unpack(f"h100-{name}", tmp_path / name))


def examined(run, **changed):
    tables = {kind: changed.get(kind.table, table) for kind, table in run.tables.items()}
    return Analysis(replace(run, tables=tables), "run").diagnose()


def with_columns(table, **columns):
    for name, values in columns.items():
        values = values if hasattr(values, "type") else pa.array([values] * len(table))
        table = table.set_column(table.column_names.index(name), table.field(name), values)
    return table


def mean(diagnosis, share):
    seconds = diagnosis.device_seconds
    return sum(share(s) * s.length_s for s in seconds) / sum(s.length_s for s in seconds)


def busy(second):
    return sum(getattr(second, part) for part in BUSY_PARTS)


@pytest.mark.parametrize("name", PROBED)
def test_each_second_adds_up_and_agrees_with_nvml(tmp_path, name):
    diagnosis = analyse(unpack(name, tmp_path), html=False)
    assert diagnosis.steps > 100 and diagnosis.unexplained_share <= 0.05
    for second in diagnosis.device_seconds:
        assert busy(second) + sum(second.idle.values()) == pytest.approx(1, abs=0.01)
    assert mean(diagnosis, busy) == pytest.approx(mean(diagnosis, lambda s: s.utilization), abs=0.1)


@pytest.mark.parametrize(
    ("name", "culprit"),
    [
        ("0.5b-long-prompts-nonstop", "30,000 prompt tokens"),
        ("0.5b-heavy-neighbour", "n=8, logprobs=20"),
        ("0.5b-heavy-class", "this load's class heavy"),
        ("0.5b-neighbours", "python3 (pid"),
        ("0.5b-eager", "--enforce-eager"),
        ("0.5b-small-kv", "this load's own requests"),
        ("0.5b-cold-compile", "Triton: kernel_unified_attention"),
        ("0.5b-older-runner-gc", "generation 2 in the engine"),
        ("0.5b-blocked-frontend", "the API server"),
        ("8b-gpu-neighbour", "python3 (pid"),
        ("8b-sync", "while sampling"),
        ("8b-sync-deep", "while sampling"),
        ("8b-no-overlap", "without overlap"),
    ],
)
def test_the_one_finding_names_its_culprit(recorded, name, culprit):
    (finding,) = examined(recorded(name)).findings
    assert culprit in finding.culprit


def test_a_busy_gpu_is_shown_to_work_for_someone_else(recorded):
    diagnosis = examined(recorded("0.5b-long-prompts-nonstop"))
    assert diagnosis.gpu.utilization > 0.85
    assert mean(diagnosis, lambda s: s.decode) < 0.1 < 0.7 < mean(diagnosis, lambda s: s.prefill)
    for stall in diagnosis.stalls:
        assert stall.cause == "prefill-interference" and "30,000" in stall.culprit
        assert stall.victim_count == len(stall.victims) >= 8


def test_idle_time_has_the_hosts_reason(recorded):
    for name, reason in [("0.5b-neighbours", "cpu-wait"), ("0.5b-eager", "launching")]:
        assert mean(examined(recorded(name)), lambda s, r=reason: s.idle.get(r, 0)) > 0.7


def test_a_healthy_server_has_a_limit_and_no_stall(recorded):
    large, small = examined(recorded("8b-healthy")), examined(recorded("0.5b-healthy"))
    assert (large.limit.kind, small.limit.kind) == ("memory-bandwidth", "host-work")
    assert small.stalls == ()


@pytest.mark.parametrize("lost", [[GpuCounters], PROBE_TABLES])
def test_either_the_counters_or_the_weights_show_the_bandwidth_limit(recorded, lost):
    run = recorded("8b-healthy")
    without = {kind.table: run.tables[kind].slice(0, 0) for kind in lost}
    assert examined(run, **without).limit.kind == "memory-bandwidth"


@pytest.mark.parametrize(
    ("name", "found", "warning"),
    [
        ("0.5b-small-kv", ["kv-preemption"], None),
        ("0.5b-eager", ["launch-bound"], None),
        ("8b-gpu-neighbour", ["gpu-contention"], None),
        ("8b-sync", [], None),
        ("0.5b-cold-compile", [], "unexplained"),
    ],
)
def test_without_the_probe_it_says_only_what_it_can(recorded, name, found, warning):
    run = recorded(name)
    diagnosis = examined(run, **{kind.table: run.tables[kind].slice(0, 0) for kind in PROBE_TABLES})
    assert causes(diagnosis) == found
    about_losses = [text for text in diagnosis.warnings if "of request time" in text]
    assert [warning in text for text in about_losses] == [True] * bool(warning)
    assert any("STALLSCOPE_PROBE" in line for line in diagnosis.not_seen)


@pytest.mark.parametrize("kind", [Step, BatchMember, Sequence, Execution])
def test_records_that_stop_halfway_blame_nobody(recorded, kind):
    run = recorded("8b-healthy")
    half = run.tables[kind].slice(0, len(run.tables[kind]) // 2)
    assert causes(checked(examined(run, **{kind.table: half}))) == []


def test_memory_is_given_by_phase(recorded):
    memory = {row.phase: row for row in examined(recorded("8b-healthy")).memory}
    assert list(memory) == ["load", "kv-cache", "graph-capture", "prefill", "decode"]
    grown = memory["kv-cache"].allocated_bytes - memory["load"].allocated_bytes
    assert grown == pytest.approx(memory["decode"].kv_bytes, rel=0.02)
    assert memory["prefill"].peak_bytes > memory["prefill"].allocated_bytes
    assert memory["load"].outside_bytes > 0
    assert 0 < memory["load"].pinned_requested_bytes <= memory["load"].pinned_taken_bytes


def test_a_slow_launch_is_time_off_the_cpu_with_who_took_it(recorded):
    deep = examined(recorded("0.5b-neighbours-deep")).deep
    slowest = deep.slow_launches[0]
    assert slowest.ms > 10 and slowest.off_cpu_ms > 0.95 * slowest.ms
    assert slowest.taken_by.startswith("python3 (pid")
    assert deep.blocked_in[0].name == "futex"


def test_polling_is_told_from_host_work_and_from_sleeping(recorded):
    spinning, sleeping = (
        examined(recorded(n)).deep for n in ("8b-sync-deep", "8b-long-prompts-kernels")
    )
    assert spinning.polling_s > spinning.host_work_s
    assert sleeping.polling_s < 0.05 * sleeping.host_work_s
    assert sleeping.blocked_in[0].name == "futex, waiting for the GPU"


def test_a_window_at_a_stall_shows_its_kernels(recorded):
    window = examined(recorded("8b-long-prompts-kernels")).kernel_windows[0]
    assert (window.trigger, window.top_kernels[0].name) == ("stall", "kernel_unified_attention")
    assert window.gpu_busy_us > 0.9 * window.seconds * 1e6


def test_in_a_container_the_neighbour_is_still_told_from_the_server(recorded):
    def as_in_container(name):
        run = recorded(name)
        return examined(run, gpu_processes=with_columns(run.tables[GpuProcess], in_server=False))

    assert causes(as_in_container("8b-gpu-neighbour")) == ["gpu-contention"]
    assert causes(as_in_container("8b-healthy")) == []


# No recording has a second rank or a lowered clock. These two edit one, and test arithmetic only.


def test_a_rank_that_starts_early_waits_for_the_other(recorded):
    run = recorded("8b-no-overlap")
    late = run.tables[Execution]
    early = with_columns(
        late, rank=1, device_forward_ns=pc.subtract(late["device_forward_ns"], 2_000_000)
    )
    one, two = examined(run), examined(run, executions=pa.concat_tables([early, late]))
    steps_per_s = mean(one, lambda s: s.decode) / 0.0062
    assert mean(two, lambda s: s.rank_wait) == pytest.approx(0.001 * steps_per_s, rel=0.1)
    assert two.findings == one.findings


@pytest.mark.parametrize(("reason", "found"), [(0x20, ["gpu-throttled"]), (0x4, [])])
def test_a_lowered_clock_counts_unless_the_default_power_limit_did_it(recorded, reason, found):
    run = recorded("8b-healthy")
    changed = {
        "gpus": with_columns(run.tables[Gpu], sm_clock_mhz=990, throttle_reasons=reason),
        "gpu_counters": with_columns(run.tables[GpuCounters], dram_share=0.3),
    }
    assert causes(examined(run, **changed)) == found


def test_the_reports_show_it_all_and_an_id_stays_text(tmp_path):
    run = unpack("h100-8b-long-prompts-kernels", tmp_path)
    manifest = run / "manifest.json"
    file, sequences = run / "sequences.arrows", read_run(run).tables[Sequence]
    hostile = pc.replace_substring(sequences["name"], "cmpl-", "<img src=x>\x1b[2J")
    with pa.ipc.new_stream(file, sequences.schema) as stream:
        stream.write_table(with_columns(sequences, name=hostile))
    manifest.write_text(manifest.read_text().replace('"sequences"', '"unchecked"'))
    printed = stallscope("report", run, "--verbose").stdout
    page = (run / "report.html").read_text()
    for heading in ("utilization.gpu", "The costliest stalls", "Memory, MiB", "cudaGraphLaunch"):
        assert heading in printed and heading in page
    assert "<img src=x>" in printed and "\x1b" not in printed
    assert "&lt;img src=x&gt;" in page and "<img src=x>" not in page
