"""What differs between vLLMs, and what the probe does in one that it does not fit."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace as Bag

import pytest

import fake_vllm
from fake_vllm import batch
from stallscope.engines.catalogue import engine_named
from stallscope.probe.vllm.memory import MemoryUse
from stallscope.probe.vllm.scheduler import Steps
from stallscope.probe.vllm.worker import Executions
from stallscope.run.probe_tables import EngineSetting, Step

# A vLLM with nothing but its way of loading plugins.
BARE_VLLM = """
import sys, types
sys.modules["vllm"] = types.ModuleType("vllm")
plugins = sys.modules["vllm.plugins"] = types.ModuleType("vllm.plugins")
plugins.load_plugins_by_group = lambda group: {}
import stallscope.probe, stallscope.tuning
assert stallscope.probe.register() is None and stallscope.tuning.register() is None
assert not plugins.load_plugins_by_group("vllm.platform_plugins")
for function in plugins.load_plugins_by_group(group="vllm.general_plugins").values():
    function()
from stallscope.probe.flusher import flusher
print(sorted({notice.part for part in flusher().collectors for notice in part.notices}))
"""


def test_an_unknown_vllm_goes_on_and_the_run_hears_why(tmp_path):
    variables = {"STALLSCOPE_PROBE": str(tmp_path), "STALLSCOPE_TABLE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", BARE_VLLM],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == "['device times', 'engine steps', 'event loop lag']"
    assert "engine steps: switched off" in done.stderr and "table" in done.stderr


def test_a_ray_worker_may_be_sent_the_variable_after_its_imports(tmp_path):
    script = BARE_VLLM.replace(
        "import stallscope.", "sys.modules['ray'] = None; import stallscope."
    )
    script = script.replace(
        "for function",
        f"import os; os.environ['STALLSCOPE_PROBE'] = {str(tmp_path)!r}\nfor function",
    )
    done = subprocess.run([sys.executable, "-c", script], env={}, capture_output=True, text=True)
    assert "engine steps" in done.stdout and "TABLE" not in done.stderr


def test_stallscope_is_no_plugin_of_a_kind_that_changes_the_front_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    groups = [group for group in project["entry-points"] if group.startswith("vllm.")]
    assert groups == [engine_named("vllm").plugin_group] == ["vllm.platform_plugins"]


def test_requests_wait_in_any_of_the_schedulers_queues():
    core = fake_vllm.core()
    scheduler, steps = core.scheduler, Steps(core)
    steps.attach()
    for _ in range(3):
        scheduler.update_from_output(scheduler.schedule(batch({"a": 1})), None)
        scheduler.deferred.append("b")
    assert [row.waiting for row in steps.drain() if isinstance(row, Step)] == [0, 1, 2]


@pytest.mark.parametrize(("stated", "tokens"), [(None, 7 * 32), (900, 900)])
def test_a_hybrid_models_cache_has_the_size_that_vllm_states(stated, tokens):
    core = fake_vllm.core()
    core.vllm_config.cache_config.kv_cache_size_tokens = stated
    assert EngineSetting(os.getpid(), "kv_tokens", tokens) in Steps(core).snapshot()


def on_a_cpu(steps, planned):
    worker = fake_vllm.Worker()
    worker.device = Bag(type="cpu")
    del worker.model_runner.cudagraph_manager
    collector = Executions(worker, Bag())
    collector.attach()
    for planned.stallscope_step in range(steps):
        worker.execute_model(planned)
        worker.sample_tokens()
    collector.detach()
    return collector


def test_a_runner_without_graphs_has_its_steps_recorded():
    assert [row.step for row in on_a_cpu(3, batch({"a": 9}, new=["a"])).drain()] == [0, 1, 2]


def test_a_runner_whose_model_is_never_seen_to_start_says_so():
    collector = on_a_cpu(20, batch({}))
    with collector.guarded():
        list(collector.drain())
    assert "unknown way" in collector.notices[0].reason


def test_an_extensible_cache_is_counted_once_at_its_final_size(monkeypatch):
    weights, context, cache = 100, 5, Bag(physical_bytes=0)
    stats = {
        "allocation": {"all": {"allocated": 1}},
        "allocated_bytes": {"all": {"current": weights, "peak": weights}},
        "reserved_bytes": {"all": {"current": weights}},
    }
    cuda = Bag(
        memory_stats_as_nested_dict=lambda _: stats,
        reset_peak_memory_stats=lambda _: None,
        host_memory_stats=dict,
    )
    monkeypatch.setitem(sys.modules, "torch", Bag(cuda=cuda, Tensor=None, nn=Bag(Parameter=None)))
    monkeypatch.setattr(
        MemoryUse, "_held_bytes", lambda _: weights + context + cache.physical_bytes
    )
    runner = Bag()
    worker = Bag(
        rank=0,
        device=Bag(type="cuda"),
        model_runner=runner,
        load_model=lambda: None,
        initialize_from_config=lambda _: setattr(runner, "extensible_kv_cache", cache),
        compile_or_warm_up_model=lambda: setattr(cache, "physical_bytes", 2),
        extend_kv_cache=lambda size: setattr(cache, "physical_bytes", size),
    )
    collector = MemoryUse(worker)
    collector.attach()
    worker.load_model()
    worker.initialize_from_config(Bag(kv_cache_tensors=[Bag(size=9000, block_stride=8)]))
    worker.compile_or_warm_up_model()
    worker.extend_kv_cache(700)
    rows = list(collector.drain())
    assert [(row.phase, row.kv_bytes) for row in rows] == [
        ("load", 0),
        ("kv-cache", 0),
        ("graph-capture", 2),
        ("kv-extended", 700),
    ]
    assert {(r.allocated_bytes - r.kv_bytes, r.outside_bytes) for r in rows} == {(weights, context)}
