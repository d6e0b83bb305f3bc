"""Pages of several engines, ranks and releases, as the engines' sources write them."""

from hypothesis import given
from hypothesis import strategies as st

from stallscope import Load, bench
from stallscope.engines import sglang, vllm
from stallscope.engines.catalogue import advice_for
from stallscope.engines.prometheus import MOST_ENGINES, SignalReader, engines_in, pooled
from stallscope.run.manifest import Server
from stallscope.run.reader import read_run
from stallscope.signals.metrics import Metrics
from stallscope.timeline.preemption import cache_ran_out


def read(engine, page):
    return SignalReader(engine.ENGINE.metrics).totals(page.encode())


def page_of_engines(usage, running=2, waiting=0):
    return "".join(
        f'vllm:kv_cache_usage_perc{{engine="{rank}",model_name="m"}} {share}\n'
        f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} {running}\n'
        f'vllm:num_requests_waiting{{engine="{rank}",model_name="m"}} {waiting}\n'
        for rank, share in enumerate(usage)
    )


@given(st.lists(st.floats(0, 1), min_size=2, max_size=12))
def test_each_engine_keeps_its_own_values(usage):
    readings = read(vllm, page_of_engines(usage))
    assert [readings[label]["kv_usage"] for label in engines_in(readings)] == usage
    assert pooled(readings) == {"kv_usage": max(usage), "running": 2 * len(usage), "waiting": 0}


def test_two_engines_at_45_percent_are_not_full(mock, tmp_path):
    mock.owner, mock.pages = "vllm", {"/metrics": page_of_engines([0.45, 0.45], 1, 3).encode()}
    bench(mock.url, Load(requests=2, output_tokens=3), out="run", html=False)
    metrics = Metrics(read_run(tmp_path / "run"))
    assert metrics.engines == ["0", "1"]
    assert metrics.peak("kv_usage") == 0.45 and not cache_ran_out(metrics)


def test_a_page_cannot_name_endless_engines():
    assert len(read(vllm, page_of_engines([0] * 1000))) <= MOST_ENGINES + 1


def test_a_deferred_request_does_not_wait_for_a_slot():
    page = """vllm:num_requests_waiting 5
vllm:num_requests_waiting_by_reason{reason="capacity"} 1
vllm:num_requests_waiting_by_reason{reason="deferred"} 4"""
    assert read(vllm, page) == {"": {"waiting": 1, "deferred": 4}}


def test_the_names_of_vllm_0_8():
    page = "vllm:gpu_cache_usage_perc 0.5\nvllm:time_per_output_token_seconds_sum 2"
    assert read(vllm, page) == {"": {"kv_usage": 0.5, "token_gap_s.sum": 2}}


def test_sglangs_ranks_and_priorities_count_once():
    page = "".join(
        f'sglang:num_retracted_requests_total{{dp_rank="{dp}",tp_rank="{tp}"}} 3\n'
        f'sglang:num_running_reqs{{dp_rank="{dp}",pp_rank="{tp}",priority=""}} 5\n'
        f'sglang:num_running_reqs{{dp_rank="{dp}",pp_rank="{tp}",priority="1"}} 4\n'
        f'sglang:prompt_tokens_total{{priority="{dp}{tp}"}} 10\n'
        for dp in range(2)
        for tp in range(4)
    )
    each = {"running": 5, "preemptions": 3}
    assert read(sglang, page) == {"0": each, "1": each, "": {"prompt_tokens": 80}}


def test_a_counter_that_joins_the_page_is_counted_from_zero(mock, tmp_path):
    def script(number):
        mock.pages["/metrics"] = b"sglang:num_queue_reqs 0\nsglang:num_retracted_requests_total 2"
        yield from mock.answer(3)

    mock.owner, mock.pages, mock.script = "sglang", {"/metrics": b"sglang:num_queue_reqs 0"}, script
    bench(mock.url, Load(requests=1), out="run", html=False)
    assert Metrics(read_run(tmp_path / "run")).gained("preemptions") == 2


def test_the_advice_for_a_full_cache_follows_what_sizes_it():
    def advised(**labels):
        labels = ",".join(f'{name}="{value}"' for name, value in labels.items())
        page = f'vllm:cache_config_info{{num_gpu_blocks="9",{labels}}} 1'.encode()
        server = vllm.ENGINE.describe(Server("url", "vllm"), {"/metrics": page}.get)
        return advice_for(server).more_kv, vllm.ENGINE.knobs.kv_tokens(4096, server.settings)

    advice, change = advised(enable_extensible_kv_cache=True, gpu_memory_utilization=None)
    assert "raise" not in advice and change is None
    advice, change = advised(enable_extensible_kv_cache=True, gpu_memory_utilization=0.5)
    assert "raise --gpu-memory-utilization" in advice
    assert (change.flags, change.drop) == ((), ("--gpu-memory-utilization",))
    advice, _ = advised(enable_extensible_kv_cache=False, kv_cache_memory_bytes=2**30)
    assert "raise --kv-cache-memory-bytes" in advice
