"""Times a table's layer against the default at sizes that the search did not choose it for, and
splits one token's time by kernel.

Usage, in vLLM's Python on the table's GPU: layer.py TABLE [TOKENS...]
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import torch

from stallscope.run.tuning import LayerTiming, range_at
from stallscope.tuning.layer_timing import gain_of
from stallscope.tuning.tables import read_table
from stallscope.tuning.worker.opening import open_bench
from stallscope.tuning.worker.protocol import Check, Compare, Compile, Describe, Open

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 40, 48, 56, 64, 96, 128, 192, 256)


def kernels_us(bench, config):
    """For one layer of one token."""
    batches = bench._batches(3, 1)
    graph = bench._graphs.capture([lambda b=b: bench._run(*b, config) for b in batches])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.us(9)
    took = defaultdict(list)
    for event in profile.events():
        if event.device_time_total:
            took[event.name].append(event.device_time_total)
    return {name: round(sum(each) / 10 / len(batches), 2) for name, each in took.items()}


def main(table, sizes):
    bench, _ = open_bench(Open(table.target.kernel, table.target.shape))
    spans = {tokens: range_at(table.tuned, tokens) for tokens in sizes}
    configs = {tokens: span.config for tokens, span in spans.items() if span}
    one = configs.get(1, {})
    variants = {
        "default": {},
        "table": one,
        "table, with Triton's own routing": {k: v * ("route" not in k) for k, v in one.items()},
        "table, with Triton's own sum": {k: v * ("wide_sum" not in k) for k, v in one.items()},
    }
    jobs = [*configs.items(), *((n, {}) for n in configs), *((1, c) for c in variants.values())]
    bench.answer(Compile(jobs))
    for tokens, config in configs.items():
        error = bench.answer(Check(tokens, config)).error
        default_us, us = bench.answer(Compare(tokens, [{}, config]))
        gain = gain_of(LayerTiming(tokens, config, tuple(us), tuple(default_us)))
        floor_us = sum(bench.answer(Describe(tokens)).floors_us.values())
        print(
            f"{tokens:4} tokens: {statistics.median(default_us):6.1f} to "
            f"{statistics.median(us):6.1f} us, {gain.speedup:.3f}x ({gain.low:.3f} to "
            f"{gain.high:.3f}); floor {floor_us:.1f} us; {error:.2%} from the reference"
        )
    for name, config in variants.items():
        bench.answer(Check(1, config))
        print(name, json.dumps(kernels_us(bench, config)))


if __name__ == "__main__":
    main(read_table(Path(sys.argv[1])), [int(word) for word in sys.argv[2:]] or SIZES)
