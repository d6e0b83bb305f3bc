"""Checks stallscope's decode kernel against 32-bit PyTorch, and times it beside vLLM's default.

Usage, in vLLM's Python on a Hopper GPU: decode.py STEP...

    check     every variant at every batch size, on awkward weights and routing, in several shapes
    time      gpt-oss-20b's layer; `time:128:1472` is for those experts and that inner width,
              and `time:32:2880:marlin` adds Marlin
    dense     the dense kernel at every batch size, in both models' shapes on 1 to 8 GPUs
    reload    graphs of the kernel and of a second layout, after their weights have been replaced
    sanitize  a few launches on small weights, to be run under compute-sanitizer
"""

import gc
import itertools
import statistics
import sys
from functools import partial
from unittest.mock import MagicMock, patch

import torch
from torch.nn import functional

from stallscope.run.tuning import LayerTiming, Shape
from stallscope.tuning import dense as dense_knobs
from stallscope.tuning.configs import spelled
from stallscope.tuning.dense import Matrix
from stallscope.tuning.families.decode import knobs
from stallscope.tuning.families.decode.dense import multiply
from stallscope.tuning.families.decode.kernel import kernel_for, weights_of
from stallscope.tuning.families.ogs import layer as ogs
from stallscope.tuning.families.ogs.layouts import Copies
from stallscope.tuning.layer_timing import gain_of
from stallscope.tuning.reloads import Reloads
from stallscope.tuning.worker.graphs import alternate
from stallscope.tuning.worker.inputs import TIMES_DEFAULT, Batch, distance, reference
from stallscope.tuning.worker.opening import open_bench
from stallscope.tuning.worker.protocol import Compare, Compile, Open

# Of 20b and 120b: whole, and as vLLM pads them on 2, 4 and 8 GPUs.
SHAPES = [Shape(n, 4, 2880, i, "mxfp4") for n in (32, 128) for i in (2880, 1472, 768, 384)]
MATRICES = [Matrix(32, 2880), Matrix(128, 2880)]
MATRICES += [m for n in (1, 2, 4, 8) for m in (Matrix(5120 // n, 2880), Matrix(2880, 4096 // n))]
SHARED_BYTES = 227 * 2**10

# Every layer has all FP4 codes. These are the powers of two of its scales, and of its inputs.
WEIGHTS = {
    "usual": ((-9, -6), 0),
    "clamped": ((-5, -2), 0),
    "from 2^-127": ((-127, -5), 0),
    "large": ((20, 24), -29),
    "small": ((-39, -36), 30),
}
ROUTINGS = {
    "spread": lambda tokens, experts: torch.randn(tokens, experts),
    "skewed": lambda tokens, experts: torch.randn(tokens, experts) + 3 * torch.randn(experts),
    "ties": lambda tokens, experts: torch.randint(-3, 0, (tokens, experts)).float(),
    "all alike": lambda tokens, experts: torch.zeros(tokens, experts),
}


def batch_of(shape, tokens, routing, power=0):
    logits = ROUTINGS[routing](tokens, shape.experts).bfloat16()
    chosen = logits.sort(dim=1, descending=True, stable=True).indices[:, : shape.per_token]
    return Batch((2.0**power * torch.randn(tokens, shape.hidden)).bfloat16(), logits, chosen)


def layer_of(shape, powers):
    with patch.object(ogs, "_EXPONENTS", powers):
        return ogs.OgsLayer(shape, ())


def check_padding(shape, layer, config, batch):
    """In a graph, whose padding changes between replays and holds NaN."""
    run = kernel_for(shape, **knobs.own_knobs(config))
    weights = weights_of(*layer._stored, layer._quantisation)
    whole, graph = run(batch.x, batch.logits, weights), torch.cuda.CUDAGraph()
    x, logits, padding = batch.x.clone(), batch.logits.clone(), torch.zeros(len(whole), dtype=bool)
    with torch.cuda.graph(graph):
        marked, unmarked = run(x, logits, weights, padding), run(x, logits, weights)
    for real in range(len(whole), -1, -1):
        x[real:], logits[real:], padding[real:] = torch.nan, torch.nan, True
        graph.replay()
        assert marked[:real].equal(whole[:real]) and unmarked[:real].equal(whole[:real]), real
        assert not marked[real:].any(), real


def check_layer(shape, name):
    """A token's result must not depend on its batch, to the bit, so one reference serves all."""
    (powers, power), errors = WEIGHTS[name], []
    layer, configs = layer_of(shape, powers), list(knobs.variants(shape, SHARED_BYTES))
    for routing in ROUTINGS:
        batch = batch_of(shape, knobs.MOST_TOKENS, routing, power)
        expected = reference(layer, batch)
        theirs = distance(layer.run(batch.x, batch.logits, {}), expected)
        for config in configs:
            whole = layer.run(batch.x, batch.logits, config)
            errors.append((distance(whole, expected), theirs))
            assert errors[-1][0] <= min(TIMES_DEFAULT * theirs, 0.01), (routing, config, errors[-1])
            for tokens in range(1, knobs.MOST_TOKENS + 1):
                found = layer.run(batch.x[:tokens], batch.logits[:tokens], config)
                assert found.equal(whole[:tokens]), (routing, config, tokens)
    for config in configs * (name == "usual"):
        check_padding(shape, layer, config, batch_of(shape, knobs.MOST_TOKENS, "skewed"))
    ours, ratio = max(ours for ours, _ in errors), max(ours / theirs for ours, theirs in errors)
    print(f"{shape}, {name}: {ours:.2%} off at most, and {ratio:.2f} of the default's error")


def check():
    with torch.device("cuda"):
        for shape, name in itertools.product(SHAPES, WEIGHTS):
            if name == "usual" or shape == SHAPES[0]:
                check_layer(shape, name)


def check_dense(matrix, sizes, with_cublas=True):
    """With a bias and without. Rows of NaN follow the batch, and must stay apart and unwritten."""
    weights, own_bias = torch.randn(matrix).bfloat16().T, torch.randn(matrix.rows).bfloat16()
    ratios = []
    for tokens, warps, bias in itertools.product(sizes, dense_knobs.WARPS, (own_bias, None)):
        x = torch.randn(tokens, matrix.depth) * 2.0 ** torch.randint(-30, 30, (tokens, 1))
        x = torch.cat([x, torch.full_like(x, torch.nan)]).bfloat16()[:tokens]
        out = x.new_full((tokens + 1, matrix.rows), torch.nan)
        assert multiply(bias, x, weights, out[:tokens], warps) and out[tokens].isnan().all()
        expected = x.float() @ weights.float() + (0 if bias is None else bias)
        default = functional.linear(x, weights.T, bias) if with_cublas else expected.bfloat16()
        theirs = distance(default, expected)
        ratios.append(distance(out[:tokens], expected) / theirs)
        assert ratios[-1] <= TIMES_DEFAULT, (tokens, warps, ratios[-1])
    print(f"{matrix}: at most {max(ratios):.2f} of the default's error")


def dense():
    with torch.device("cuda"):
        for matrix in MATRICES:
            check_dense(matrix, range(1, dense_knobs.MOST_TOKENS + 1))


def tensors_of(layer):
    weights = weights_of(*layer._stored, layer._quantisation)
    return [one.data for part in weights.values() for one in part]


def reload():
    """The weights are written in place, as vLLM does it for its own graphs."""
    shape, worker = SHAPES[0], MagicMock()
    copies = Copies(Reloads(worker))
    with torch.device("cuda"):
        with patch.object(ogs, "with_layouts", copies.load):
            layer = ogs.OgsLayer(shape, (4,))
        newer, batch = ogs.OgsLayer(shape, (4,)), batch_of(shape, 8, "spread")
        worker.compile_or_warm_up_model()
        graphs = []
        for config in ({}, {"block_n": 128}, next(knobs.variants(shape, SHARED_BYTES))):
            layer.run(batch.x, batch.logits, config)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                graphs.append((config, graph, layer.run(batch.x, batch.logits, config)))
        worker.reload_weights()
        for old, new in zip(tensors_of(layer), tensors_of(newer), strict=True):
            old.copy_(new)
        expected = reference(newer, batch)
        for when in ("before", "after"):
            for config, graph, result in graphs:
                graph.replay()
                print(f"{when} the refresh, {config} is {distance(result, expected):.2%} off")
            worker.model_runner.execute_model(MagicMock())
        assert all(distance(result, expected) < 0.01 for *_, result in graphs)


def sanitize():
    with torch.device("cuda"):
        for matrix in (Matrix(32, 2880), Matrix(2880, 512), Matrix(1280, 4096)):
            # cuBLAS's own bfloat16 kernels crash under racecheck.
            check_dense(matrix, (1, 9, 16), with_cublas=False)
        for shape in (Shape(8, 4, 2880, 2880, "mxfp4"), Shape(40, 4, 2880, 384, "mxfp4")):
            layer = layer_of(shape, WEIGHTS["usual"][0])
            configs = knobs.variants(shape, SHARED_BYTES)
            for config, tokens in zip(configs, itertools.cycle((1, 5, 32, 9, 8))):
                batch = batch_of(shape, tokens, "skewed")
                print(distance(layer.run(batch.x, batch.logits, config), reference(layer, batch)))


def time_marlin(bench, marlins, tokens):
    """Its rounds and the default's, on the batches of `Compare`."""
    from marlin_layer import padded

    batches, width = bench._batches(2, tokens), next(iter(marlins.values())).hidden
    calls = [partial(marlins[layer], padded(b.x, width), b.logits) for layer, b in batches]
    with torch.device("cuda"):
        expected = reference(*batches[0])
    assert distance(calls[0]()[:, : expected.shape[1]], expected) < 0.02
    defaults = [partial(bench._run, *one, {}) for one in batches]
    return alternate([bench._graphs.capture(own) for own in (calls, defaults)])


def time(experts=32, inner=2880, *others):
    shape = Shape(int(experts), 4, 2880, int(inner), "mxfp4")
    bench, opened = open_bench(Open("matmul_ogs", shape))
    sizes, configs = (1, 2, 4, 8, 16, 32), list(knobs.variants(shape, SHARED_BYTES))
    print(f"{opened.target.device}, {shape}; a copy moves {bench._bytes_per_s / 1e12:.2f} TB/s")
    bench.answer(Compile([(tokens, {}) for tokens in sizes]))
    for tokens in sizes:
        default_us, *rounds = bench.answer(Compare(tokens, [{}, *configs]))
        us, config = min(zip(rounds, configs, strict=True), key=lambda one: sum(one[0]))
        # Of the very batches that were timed.
        read = statistics.fmean(len(b.chosen.unique()) for _, b in bench._batches(2, tokens))
        floor_us = 1e6 * 3 * read * bench._matrix_bytes / bench._bytes_per_s
        print(
            f"{gain_line(tokens, us, default_us)}, {floor_us / statistics.median(us):.0%} of a "
            f"copy's bandwidth, with {spelled(config)}; "
            f"all: {[round(statistics.median(one), 1) for one in rounds]}"
        )
    if "marlin" in others:
        from marlin_layer import MarlinLayer

        marlins = {layer: MarlinLayer(layer) for layer in bench._layers}
        for tokens in sizes:
            print(f"{gain_line(tokens, *time_marlin(bench, marlins, tokens))}, with Marlin")


def gain_line(tokens, us, default_us):
    gain = gain_of(LayerTiming(tokens, {}, tuple(us), tuple(default_us)))
    return (
        f"{tokens:2} tokens: {statistics.median(default_us):6.1f} to {statistics.median(us):6.1f} "
        f"us, {gain.speedup:.2f}x ({gain.low:.2f} to {gain.high:.2f})"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    for step in sys.argv[1:]:
        name, *arguments = step.split(":")
        globals()[name](*arguments)
        # To free this step's graphs during a later capture would break it.
        gc.collect()
