"""The shape of vLLM's scheduler and worker, for the probe's protocol."""

import time
from types import SimpleNamespace as Bag


def batch(tokens, new=(), drafts=None, preempted=()):
    return Bag(
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_new_reqs=[Bag(req_id=name) for name in new],
        scheduled_spec_decode_tokens=drafts or {},
        preempted_req_ids=set(preempted),
    )


class Scheduler:
    def __init__(self):
        self.requests, self.waiting, self.deferred = {}, [], []
        self.kv_cache_manager = Bag(usage=0.97)

    def get_request_counts(self):
        return 0, len(self.waiting) + len(self.deferred)

    def schedule(self, planned):
        return planned

    def update_from_output(self, planned, output):
        return output


def core():
    config = Bag(
        scheduler_config=Bag(max_num_seqs=4, max_num_batched_tokens=256, async_scheduling=True),
        cache_config=Bag(num_gpu_blocks=7, block_size=32),
        model_config=Bag(enforce_eager=False),
        parallel_config=Bag(pipeline_parallel_size=1),
    )
    return Bag(scheduler=Scheduler(), vllm_config=config, preprocess_add_request=lambda r: (r, 0))


def torch(lag_ns):
    return Bag(cuda=Bag(current_stream=lambda: Bag(cuda_stream=lag_ns)))


def set_forward_context(cudagraph_runtime_mode):
    pass


class Runner:
    def __init__(self):
        self.cudagraph_manager = Bag(run_fullgraph=lambda: None)

    def execute_model(self, planned):
        if planned.scheduled_new_reqs:
            set_forward_context(cudagraph_runtime_mode=Bag(name="PIECEWISE"))
        elif planned.total_num_scheduled_tokens:
            self.cudagraph_manager.run_fullgraph()


class Worker:
    rank, device = 0, Bag(type="cuda")

    def __init__(self, preparing_s=0.0):
        self.model_runner, self._preparing_s = Runner(), preparing_s

    def execute_model(self, planned):
        time.sleep(self._preparing_s)
        self.model_runner.execute_model(planned)

    def sample_tokens(self):
        return "tokens"
