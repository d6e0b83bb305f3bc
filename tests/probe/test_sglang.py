"""The probe's collectors against the shape of SGLang. A real one is in tests/live."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace as Bag

import pytest

import fake_vllm
from stallscope.probe import cuda_events
from stallscope.probe.sglang.frontend import Handovers
from stallscope.probe.sglang.scheduler import Steps
from stallscope.probe.sglang.worker import Executions
from stallscope.run.probe_tables import BatchMember, Preemption, Sequence, Step
from support import build_library


class Request:
    def __init__(self, rid, **sampling):
        self.rid, self.origin_input_ids, self.is_retracted = rid, [0] * 9, False
        self.return_logprob, self.logprob_start_len = False, -1
        greedy = {"max_new_tokens": 8, "temperature": 1.0, "top_k": 1}
        self.sampling_params = Bag(**greedy | sampling)


class Scheduler:
    device = "cpu"

    def __init__(self, drafts=False):
        self.forward_ct, self.waiting_queue, self.prefill_admission_no_token = 0, [], False
        self.grammar_manager = Bag(grammar_queue=[])
        self.spec_algorithm = Bag(is_none=lambda: not drafts)
        self.pool_stats_observer = Bag(get_pool_stats=lambda: Bag(get_max_pool_usage=lambda: 0.4))
        runner = Bag(forward=lambda: None)
        worker = Bag(model_runner=runner, forward_batch_generation=lambda: runner.forward())
        self.tp_worker = self.model_worker = worker

    def _add_request_to_queue(self, request):
        pass

    def get_next_batch_to_run(self, batch, full=False):
        return Bag(batch_to_run=batch, running_batch=Bag(batch_is_full=full))

    def run_batch(self, batch):
        batch.forward_iter = self.forward_ct = self.forward_ct + 1
        self.model_worker.forward_batch_generation()
        return Bag(can_run_cuda_graph=batch.forward_mode.is_decode())

    def process_batch_result(self, batch):
        pass

    def launch(self, batch, **plan):
        self.run_batch(self.get_next_batch_to_run(batch, **plan).batch_to_run)
        return batch

    def step(self, batch, **plan):
        self.process_batch_result(self.launch(batch, **plan))


def batch(*requests, lengths=None, decoding=None):
    mode = Bag(is_decode=lambda: lengths is None)
    return Bag(reqs=list(requests), forward_mode=mode, extend_lens=lengths, decoding_reqs=decoding)


def watched(*requests, drafts=False):
    scheduler = Scheduler(drafts)
    collector = Steps(scheduler, Bag(get_spec=lambda: Bag(speculative_num_draft_tokens=4)))
    collector.attach()
    for request in requests:
        scheduler._add_request_to_queue(request)
    return scheduler, collector


def of(kind, rows):
    return [row for row in rows if isinstance(row, kind)]


@pytest.mark.parametrize("overlap", [False, True])
def test_either_loop_gives_each_steps_members(overlap):
    a, b = Request("a"), Request("b", top_k=1 << 30, top_p=0.9, regex="private")
    scheduler, collector = watched(a, b)
    plan = [batch(a, lengths=[9]), batch(b, a, lengths=[1, 1], decoding=[a])]
    in_flight = []
    for planned in [*plan, batch(a, b), batch(a, b)]:
        in_flight.append(scheduler.launch(planned))
        if len(in_flight) > overlap:
            scheduler.process_batch_result(in_flight.pop(0))
    for planned in in_flight:
        scheduler.process_batch_result(planned)
    rows = list(collector.drain())
    assert [(s.step, s.prefill_tokens, s.decode_tokens) for s in of(Step, rows)] == [
        *((1, 9, 0), (2, 1, 1), (3, 0, 2), (4, 0, 2))
    ]
    assert [s.options for s in of(Sequence, rows)] == [
        *("", "temperature=1 top_p=0.9 structured_outputs")
    ]
    assert {
        (s.sequence, s.first_step, s.steps) for s in of(BatchMember, rows) if not s.prefill
    } == {*((0, 2, 3), (1, 3, 2))}


def test_a_retracted_request_is_preempted_and_no_new_arrival():
    a, b = Request("a"), Request("b")
    scheduler, collector = watched(a, b)
    scheduler.step(batch(a, b))
    b.is_retracted = True
    scheduler._add_request_to_queue(b)
    scheduler.step(batch(a))
    rows = list(collector.drain())
    assert [(p.sequence, p.step) for p in of(Preemption, rows)] == [(1, 2)]
    assert len(of(Sequence, rows)) == 2


def test_a_queue_lacks_kv_from_a_refusal_until_the_batch_has_room():
    scheduler, collector = watched(a := Request("a"))
    scheduler.waiting_queue.append("b")
    for scheduler.prefill_admission_no_token, full in [(0, 1), (1, 1), (0, 1), (0, 0)]:
        scheduler.step(batch(a), full=full)
    assert [s.lacked_kv for s in of(Step, collector.drain())] == [False, True, True, False]


def test_drafts_count_as_decode_tokens():
    scheduler, collector = watched(a := Request("a"), drafts=True)
    for _ in range(2):
        scheduler.step(batch(a))
    assert [(s.prefill_tokens, s.decode_tokens) for s in of(Step, collector.drain())] == [
        (0, 4)
    ] * 2


def test_a_request_is_forgotten_once_the_engine_frees_it():
    scheduler, collector = watched(a := Request("a"))
    scheduler.step(batch(a))
    list(collector.drain())
    assert "a" in collector.present()
    del a
    scheduler.get_next_batch_to_run(None)
    assert "a" not in collector.present()


def test_a_batch_of_another_shape_switches_the_collector_off():
    scheduler, collector = watched()
    assert scheduler.get_next_batch_to_run("odd").batch_to_run == "odd"
    assert collector.failed and "get_next_batch_to_run" not in vars(scheduler)


def test_device_times_come_from_the_stream_of_the_forward_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(
        cuda_events, "DRIVER", str(build_library("cuda.c", tmp_path / "libcuda.so"))
    )
    torch = Bag(version=Bag(cuda="13"))
    monkeypatch.setitem(sys.modules, "torch", torch)
    scheduler = Scheduler()
    scheduler.device = "cuda"
    collector = Executions(scheduler, rank=1)
    collector.attach()
    torch.cuda = fake_vllm.torch(lag_ns=0).cuda
    scheduler.step(batch(lengths=[]))
    scheduler.step(batch())
    rows = list(collector.drain())
    assert [(r.rank, r.step, r.graph) for r in rows] == [(1, 1, "eager"), (1, 2, "full")]
    assert all(0 < r.device_forward_ns <= r.device_end_ns for r in rows)


def test_choices_are_traced_to_their_request(monkeypatch):
    class Given(Bag):
        def regenerate_rid(self):
            self.rid = f"random-{time.monotonic_ns()}"
            return self.rid

    class Several(Bag):
        pass

    class Single(Bag):
        pass

    messages = Bag(
        GenerateReqInput=Given,
        TokenizedGenerateReqInput=Single,
        BatchTokenizedGenerateReqInput=Several,
    )
    monkeypatch.setitem(sys.modules, "sglang.srt.managers.io_struct", messages)
    manager = Bag(_dispatch_to_scheduler=lambda message: "sent")
    collector = Handovers(manager)
    collector.attach()
    choice = Given(rid="ours").regenerate_rid()
    for message in Single(rid=choice), Several(batch=[Single(rid="b")]), Bag(rid="an abort"):
        assert manager._dispatch_to_scheduler(message) == "sent"
    assert [(row.name, row.request) for row in collector.drain()] == [(choice, "ours"), ("b", "b")]


def test_a_module_is_hooked_only_once_the_server_imports_it(tmp_path):
    (tmp_path / "engine.py").write_text("class Loop:\n    def run(self): print('ran')")
    script = """
import sys
from stallscope.probe.entry_hooks import EntryHook, install_entry_hooks
probe = lambda loop: print("probed")
hooks = [EntryHook("a", "engine:Loop.run", probe), EntryHook("b", "gone:A.b", probe)]
install_entry_hooks(hooks, importing=False)
assert "engine" not in sys.modules
import engine
engine.Loop().run(), engine.Loop().run()
"""
    environment = os.environ | {"STALLSCOPE_PROBE": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.split() == [b"probed", b"ran", b"ran"]
    assert done.stderr.count(b"switched off") == 1
