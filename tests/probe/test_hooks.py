"""The probe's collectors against the shape of vLLM. Real vLLM is in tests/live."""

import ctypes
import gc
import sys
import threading
import time
from types import SimpleNamespace as Bag

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fake_vllm
from fake_vllm import batch
from stallscope.probe import cuda_events, executions, kernel_windows
from stallscope.probe.batch_encoder import BatchEncoder
from stallscope.probe.collector import MAX_BUFFERED
from stallscope.probe.cpu_times import CpuTimes
from stallscope.probe.device_timer import StepTimes
from stallscope.probe.pauses import GcPauses, TritonCompiles
from stallscope.probe.vllm import worker as worker_module
from stallscope.probe.vllm.scheduler import Steps
from stallscope.probe.vllm.worker import Executions
from stallscope.run.probe_tables import (
    BatchMember,
    Kernel,
    KernelWindow,
    Preemption,
    Sequence,
    Step,
)
from stallscope.run.spool import ProbeCommand
from support import build_library, wait_until


def of(kind, rows):
    return [row for row in rows if isinstance(row, kind)]


@pytest.fixture
def engine():
    core = fake_vllm.core()
    steps = Steps(core)
    steps.attach()

    def step(planned):
        return core.scheduler.update_from_output(core.scheduler.schedule(planned), "output")

    return Bag(core=core, scheduler=core.scheduler, steps=steps, step=step)


def test_steps_have_their_members_and_options_but_no_text(engine):
    sampling = Bag(logprobs=20, temperature=0, top_p=0.9, bad_words=["private"])
    for name in ("0_cmpl-a", "1_cmpl-a"):
        engine.core.preprocess_add_request(
            Bag(request_id=name, num_prompt_tokens=9, sampling_params=sampling)
        )
    rows = [*engine.steps.drain(), *engine.steps.drain()]
    engine.step(batch({"0_cmpl-a": 9}, new=["0_cmpl-a"]))
    engine.step(batch({"0_cmpl-a": 3, "1_cmpl-a": 9}, ["1_cmpl-a"], {"0_cmpl-a": [5, 6]}))
    engine.scheduler.waiting.append("1_cmpl-a")
    engine.step(batch({"0_cmpl-a": 1}, preempted=["1_cmpl-a"]))
    engine.step(batch({}))
    rows += engine.steps.drain()
    assert [(s.name, s.options) for s in of(Sequence, rows)] == [
        ("cmpl-a", "logprobs=20 top_p=0.9 bad_words")
    ] * 2
    assert [(s.prefill_tokens, s.decode_tokens, s.waiting, s.kv_usage) for s in of(Step, rows)] == [
        (9, 0, 0, -1),
        (9, 3, 0, -1),
        (0, 1, 1, 0.97),
    ]
    assert [(p.sequence, p.step) for p in of(Preemption, rows)] == [(1, 2)]


@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from("abc"), st.sampled_from([1, 1, 1, 7])),
            st.sampled_from([1, 1, 1, 3]),
            st.booleans(),
        )
    )
)
def test_batch_members_decode_into_the_steps_that_they_came_from(plan):
    encoder, members, wanted, step, last = BatchEncoder(1), [], [], 0, None
    for tokens, advance, flush in plan:
        step += advance
        if tokens == last and advance == 1 and set(tokens.values()) == {1}:
            prefill, decode = 0, encoder.repeat(step)
        else:
            prefill, decode = encoder.add_step(step, tokens, {}, (), ord)
        last = tokens
        assert (prefill, decode) == tuple(sum(n for n in tokens.values() if n == k) for k in (7, 1))
        wanted += [(step, ord(name), count, count > 1) for name, count in tokens.items()]
        members += encoder.close() if flush else []
    unfolded = [
        (member.first_step + offset, member.sequence, member.tokens, member.prefill)
        for member in members + encoder.close()
        for offset in range(member.steps)
    ]
    assert sorted(unfolded) == sorted(wanted)


def test_repeated_steps_keep_their_members_across_a_flush(engine):
    rows = []
    for number in range(6):
        engine.step(batch({"a": 1, "b": 1}))
        rows += engine.steps.drain() if number % 3 == 2 else []
    assert [(s.step, s.sequences, s.decode_tokens) for s in of(Step, rows)] == [
        (number, 2, 2) for number in range(6)
    ]
    assert (
        sorted((s.first_step, s.steps) for s in of(BatchMember, rows))
        == [(0, 3)] * 2 + [(3, 3)] * 2
    )


def test_a_batch_of_another_shape_switches_the_collector_off_with_one_message(engine, caplog):
    assert [engine.step(Bag()) for _ in range(3)] == ["output"] * 3
    assert len(caplog.records) == 1
    assert "num_scheduled_tokens" in engine.steps.notices[0].reason
    assert not {"schedule", "update_from_output"} & vars(engine.scheduler).keys()


def test_the_servers_own_error_passes_through_unchanged(engine):
    with pytest.raises(TypeError):
        engine.scheduler.schedule()
    assert not engine.steps.failed


def test_the_buffer_and_the_list_of_requests_are_bounded(engine):
    for number in range(MAX_BUFFERED):
        engine.step(batch({f"request-{number}": 1}))
    assert len(engine.steps.buffer) == MAX_BUFFERED
    assert len(of(BatchMember, engine.steps.drain())) == MAX_BUFFERED // 2
    assert "rows were lost" in engine.steps.notices[0].reason
    list(engine.steps.drain())
    assert not of(Sequence, engine.steps.snapshot())


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setattr(
        cuda_events, "DRIVER", str(build_library("cuda.c", tmp_path / "libcuda.so"))
    )
    return ctypes.CDLL(cuda_events.DRIVER)


@pytest.fixture
def rank(driver, monkeypatch, request):
    def start(lag_ns, preparing_s=0.0):
        monkeypatch.setitem(sys.modules, "torch", fake_vllm.torch(lag_ns))
        monkeypatch.setattr(worker_module, "flusher", lambda: Bag(add=lambda collector: None))
        worker = fake_vllm.Worker(preparing_s)
        collector = Executions(worker, Bag())
        collector.attach()
        request.addfinalizer(collector.detach)

        def step(number, planned, sampled=True):
            planned.stallscope_step = number
            worker.execute_model(planned)
            return worker.sample_tokens() if sampled else None

        return collector, step

    return start


def test_device_times_are_on_the_hosts_clock(rank):
    collector, step = rank(lag_ns=30_000_000)
    assert step(0, batch({"a": 9}, new=["a"])) == "tokens"
    step(1, batch({"a": 1}), sampled=False)
    step(2, batch({"a": 1}))
    time.sleep(0.05)
    first, unsampled, last = collector.drain()
    assert [first.graph, last.graph] == ["piecewise", "full"]
    assert unsampled.device_end_ns == unsampled.device_launched_ns
    slack_ns = last.clock_error_ns + 1000
    assert last.forward_ns - slack_ns <= last.device_forward_ns - 30_000_000
    assert last.device_forward_ns - 30_000_000 <= last.launched_ns + slack_ns


def test_a_steps_cpu_time_leaves_out_its_sleep_and_the_pause_before_it(rank):
    collector, step = rank(lag_ns=0, preparing_s=0.03)
    for number in range(4):
        step(number, batch({"a": 1}))
        if number == 1:
            sum(range(2_000_000))
    rows = list(collector.drain())
    assert len(rows) == 4
    assert all(0 <= row.run_ns < 10_000_000 < row.end_ns - row.start_ns for row in rows)


def test_cpu_time_is_read_seldom_only_while_the_thread_keeps_its_cpu():
    times, clock = CpuTimes(), Bag(now=10**9, cpu=1)

    def run(*lost_us):
        steps = []
        for number, lost in enumerate(lost_us):
            step, took = StepTimes(number, clock.now), (1000 + lost) * 1000
            step.cpu_start_ns = clock.cpu * (clock.cpu == 1)
            step.end_ns, clock.now, clock.cpu = *[clock.now + took] * 2, clock.cpu + 10**6
            step.cpu_end_ns = clock.cpu * (took > times.quick_ns or number % 32 == 31)
            steps.append(step)
        times.fill_in(steps)
        return sum(bool(step.cpu_end_ns) for step in steps), [s.run_ns // 1000 for s in steps]

    assert run(*[20] * 64) == (64, [1000] * 64)
    readings, ran_us = run(*[20] * 50, 5000, *[20] * 13)
    assert (readings, set(ran_us)) == (3, {1020})
    assert run(*[200] * 64)[0] == 2
    assert run(*[200] * 64) == (64, [1000] * 64)


def test_events_are_never_waited_for(rank):
    collector, step = rank(lag_ns=10**12)
    step(0, batch({"a": 1}))
    assert list(collector.drain()) == []
    assert not collector.failed


def test_events_are_used_again(rank, driver):
    collector, step = rank(lag_ns=0)
    made = ctypes.c_int.in_dll(driver, "made")
    before = made.value
    for number in range(50):
        step(number, batch({"a": 1}))
        assert len(list(collector.drain())) == 1
    assert made.value - before == 3


@pytest.mark.parametrize(("lag_ns", "timed"), [(0, 1 + 3 + 1), (20_000_000, 41)])
def test_replays_are_timed_sparsely_only_while_the_device_waits(
    rank, driver, monkeypatch, lag_ns, timed
):
    now = ctypes.c_int64.in_dll(driver, "set_ns")
    now.value = 10**9
    for module in (cuda_events, executions, worker_module):
        monkeypatch.setattr(module, "monotonic_ns", lambda: now.value)
    collector, step = rank(lag_ns)
    for _ in range(2):
        step(0, batch({"a": 9}, new=["a"]))
        for number in range(1, 41):
            now.value += 2_000_000
            step(number, batch({"a": 1}))
        now.value += 30_000_000
        rows = list(collector.drain())
    assert [row.step for row in rows] == list(range(41))
    assert sum(row.device_end_ns > 0 for row in rows) == timed


def test_a_long_collection_is_noted():
    heap, collector = [[] for _ in range(300_000)], GcPauses()
    collector.attach()
    gc.collect()
    collector.detach()
    assert heap and "generation 2" in [pause.name for pause in collector.drain()]


def test_a_triton_compilation_is_noted_with_its_kernel(monkeypatch):
    class JITFunction:
        fn = Bag(__name__="attend")

        def _do_compile(self, key):
            return key

    monkeypatch.setitem(sys.modules, "triton.runtime.jit", Bag(JITFunction=JITFunction))
    collector = TritonCompiles()
    collector.attach()
    assert JITFunction()._do_compile("compiled") == "compiled"
    assert [pause.name for pause in collector.drain()] == ["Triton: attend"]


@pytest.fixture
def cupti(tmp_path, monkeypatch):
    path = str(build_library("cupti.c", tmp_path / "libcupti.so.13"))
    monkeypatch.setattr(kernel_windows, "find_library", lambda: path)
    monkeypatch.setattr(cuda_events, "DRIVER", path)
    library = ctypes.CDLL(path)
    return Bag(**{n: ctypes.c_int.in_dll(library, n) for n in ("enabled", "attached", "version")})


def test_a_window_gives_kernels_and_copies_on_the_hosts_clock(cupti):
    lock = threading.Lock()
    collector, before_ns = kernel_windows.KernelWindows(lock), time.monotonic_ns()
    collector.apply_order(ProbeCommand(kernels="now"))
    collector.between_steps(has_work=True)
    assert cupti.enabled.value == 1 << 10 | 1 << 1 and lock.locked()
    wait_until(lambda: collector.between_steps(has_work=True) or not collector.armed)
    assert cupti.enabled.value == cupti.attached.value == 0 and not lock.locked()
    rows = list(collector.drain())
    kernel, copy = of(Kernel, rows)
    assert (kernel.name, kernel.device, kernel.stream, kernel.correlation) == (
        "gemm(float*, int)",
        *(1, 7, 42),
    )
    assert (copy.name, copy.copied_bytes, copy.end_ns - copy.start_ns) == (
        "Memcpy DtoH",
        4096,
        2000,
    )
    assert before_ns < kernel.end_ns < time.monotonic_ns()
    assert len(of(KernelWindow, rows)) == 1


def test_a_window_with_more_rows_than_the_buffer_is_kept_whole(cupti, monkeypatch):
    many = [Kernel(1, "gemm", 0, 0, 0, 1, 2)] * (2 * MAX_BUFFERED)
    stop = kernel_windows.Cupti.stop
    monkeypatch.setattr(kernel_windows.Cupti, "stop", lambda *given: stop(*given) and many)
    collector = kernel_windows.KernelWindows(threading.Lock())
    collector.apply_order(ProbeCommand(kernels="now"))
    for has_work in (True, False):
        collector.between_steps(has_work)
    assert of(Kernel, collector.drain()) == many and not collector.notices


def test_no_window_opens_with_a_cupti_that_cannot_be_detached(cupti):
    cupti.version.value, collector = 23, kernel_windows.KernelWindows(threading.Lock())
    collector.apply_order(ProbeCommand(kernels="now"))
    collector.between_steps(has_work=True)
    assert collector.failed and not cupti.attached.value


def test_a_window_opens_at_a_stall_but_not_after_idleness(cupti, monkeypatch):
    collector, clock = kernel_windows.KernelWindows(threading.Lock()), [10**10]
    monkeypatch.setattr(kernel_windows, "monotonic_ns", lambda: clock[0])
    collector.apply_order(ProbeCommand(kernels="stalls"))

    def after(ms, has_work=True):
        clock[0] += ms * 10**6
        collector.between_steps(has_work)
        return bool(cupti.enabled.value)

    assert [after(3), after(3), after(4), after(3, False), after(900), after(3)] == [False] * 6
    assert after(200)
    assert not after(3, has_work=False)
