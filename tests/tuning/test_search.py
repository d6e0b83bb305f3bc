"""The search's logic, against a worker whose times are a formula."""

import itertools
import math
import random
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from stallscope.errors import InputError
from stallscope.run.tuning import Device, Fault, Shape, Size, Target, range_at
from stallscope.tuning.configs import key_of, tile_for
from stallscope.tuning.families import family_named
from stallscope.tuning.journal import JOURNAL_FILE, Journal
from stallscope.tuning.layer_timing import time_layers
from stallscope.tuning.measuring import Measurer
from stallscope.tuning.pool import Pool
from stallscope.tuning.search import Scope, Search
from stallscope.tuning.supervisor import WorkerLost
from stallscope.tuning.verdict import table_of
from stallscope.tuning.worker import protocol as p
from stallscope.workflows.tuning import searching
from stallscope.workflows.tuning.subject import Subject
from stallscope.workflows.tuning.workers import Workers

SHAPE = Shape(32, 4, 2880, 2880, "mxfp4")
OPENED = p.Opened(Target("matmul_ogs", "GPU", {}, SHAPE), Device("sm90", 232448, 0), (), 2)
DEFAULT = {"block_m": 16, "block_n": 256, "block_k": 128, "split_k": 1, "num_warps": 8}
DEFAULT |= {"num_stages": 4, "group_m": 8, "wide_sum": 0, "maxnreg": 0}


def near(**best):
    """Each doubling of a knob away from `best` costs a tenth."""
    return lambda tile: 1 + sum(abs(math.log2(tile[k] / v)) for k, v in best.items()) / 10


class Formula:
    def __init__(self, cost, fault=lambda tile: None, noise=0.002):
        self.cost, self.fault, self.noise, self.asked = cost, fault, noise, []
        self.draws = random.Random(0)

    def us(self, tokens, part, config):
        return self.cost(tokens, part)(
            DEFAULT | tile_for(part, config)
        ) * self.draws.lognormvariate(0, self.noise)

    def ask(self, request, kind, patience_s):
        self.asked.append(request)
        parts = ("up", "down")
        match request:
            case p.Compile(jobs):
                return [p.Outcome()] * len(jobs)
            case p.Describe(tokens):
                return Size(tokens, dict.fromkeys(parts, DEFAULT), dict.fromkeys(parts, 0.5))
            case p.Compare(tokens, configs):
                return [
                    tuple(sum(self.us(tokens, q, c) for q in parts) for _ in range(16))
                    for c in configs
                ]
        for part in parts:
            if fault := self.fault(tile_for(part, request.config)):
                if fault is Fault.WRONG:
                    return p.Outcome(fault=fault)
                raise WorkerLost(fault, "")
        return p.Outcome(self.us(request.tokens, getattr(request, "part", "up"), request.config))


def tuned(worker, tokens=(2,), keep_layout=False, deadline=math.inf):
    scope = Scope(family_named("matmul_ogs"), OPENED, tokens, keep_layout)
    measurer = worker if isinstance(worker, Pool) else Measurer(worker, Journal(Path()))
    search = Search(scope, measurer, lambda *_: None)
    ended = search.run(deadline)
    time_layers(search, deadline)
    return table_of(measurer.journal, scope.family), measurer.journal, ended


def test_each_projection_gets_its_own_best_tile():
    bests = {"up": near(block_n=128, block_k=256), "down": near(block_n=256, split_k=4)}
    ((only,), journal, ended) = tuned(Formula(lambda tokens, part: bests[part]))
    assert ended and len(journal.screened(2, "up")) < 300
    assert [bests[part](DEFAULT | tile_for(part, only.config)) for part in bests] == [1, 1]


def test_more_sizes_are_measured_around_a_cliff():
    def cost(tokens, part):
        return near(block_k=512, num_stages=2) if tokens <= 4 else near(block_k=64, num_stages=2)

    table, journal, _ = tuned(Formula(cost), tokens=(2, 16))
    assert [(one.min_tokens, one.max_tokens) for one in table] == [(2, 4), (5, 16)]
    assert {4, 5} < set(journal.layer_timings) and len(journal.layer_timings) < 8


def test_the_decode_kernel_wins_only_by_measurement_and_never_past_its_largest_batch():
    class WithKernel(Formula):
        def us(self, tokens, part, config):
            if "decode.warps" not in config:
                return super().us(tokens, part, config)
            assert tokens <= 32
            return (1.1 if tokens == 1 else 0.9) + config["decode.stages"] / 100

    worker = WithKernel(lambda *_: near(block_k=256), noise=0.0001)
    table, *_ = tuned(worker, tokens=(1, 2, 32, 64))
    found = [(one.min_tokens, one.max_tokens, one.config.get("decode.stages")) for one in table]
    assert found == [(1, 1, None), (2, 32, 3), (33, 64, None)]


def test_a_win_inside_the_noise_is_no_win():
    table, *_ = tuned(Formula(lambda *_: lambda tile: 1, noise=0.1))
    assert [one.config for one in table] == [None]


@pytest.mark.parametrize("fault", [Fault.WRONG, Fault.CRASHED, Fault.HUNG])
def test_the_fastest_tile_is_recorded_and_skipped_if_it_fails(fault):
    worker = Formula(lambda *_: near(split_k=8), lambda t: t.get("split_k", 1) > 4 and fault)
    (only,), journal, _ = tuned(worker)
    assert (only.config["up.split_k"], only.config["down.split_k"]) == (4, 4)
    assert {one.fault for one in journal.faults()} == {fault}


def test_a_layout_is_taken_only_if_it_pays_and_is_allowed():
    def warps(gain, keep_layout):
        def cost(tile):
            return near(split_k=4)(tile) * (1 - gain * (tile["num_warps"] == 4))

        Path(JOURNAL_FILE).unlink(missing_ok=True)
        return tuned(Formula(lambda *_: cost), keep_layout=keep_layout)[0][0].config["up.num_warps"]

    assert [warps(0.2, False), warps(0.02, False), warps(0.2, True)] == [4, 8, 8]


def test_a_search_that_ran_out_of_time_goes_on_without_measuring_twice(monkeypatch):
    worker = Formula(lambda *_: near(block_n=128, split_k=4))
    monkeypatch.setattr(time, "monotonic", lambda: len(worker.asked))
    _, journal, ended = tuned(worker, deadline=20)
    assert not ended and len(worker.asked) < 50 and journal.layer_timings
    with Path(JOURNAL_FILE).open("a") as file:
        file.write('\n{"type":"screening","tok')
    table, _, ended = tuned(worker)
    screens = [(r.part, key_of(r.config)) for r in worker.asked if isinstance(r, p.Screen)]
    assert ended and len(screens) == len(set(screens))
    assert range_at(table, 2).config["down.split_k"] == 4


@pytest.mark.parametrize("arch", ["gfx1151", "gfx942", "gfx950"])
def test_amd_tiles_fit_its_memory_and_its_layout(arch):
    family, device = family_named("matmul_ogs"), Device(arch, 65536, 0)
    knobs, shape = family.knobs(device), Shape(32, 4, 3072, 3072, "mxfp4")
    every = (dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))
    tiles = [tile for tile in every if family.fits(tile, "up", 2, shape, device)]
    shapes = {(t["block_m"], t["block_n"], t["block_k"]) for t in tiles}
    assert family.layout_knob(device) is None and ("kpack" in knobs) == (arch != "gfx1151")
    assert (32, 512, 512) not in shapes
    if arch == "gfx950":
        assert {k for *_, k in shapes} == {256, 512}
    else:
        assert {(32, 32, 128), (16, 128, 128), (32, 256, 128)} < shapes


class Slower(Formula):
    """A GPU of the same kind that takes longer for everything, and may be lost."""

    def __init__(self, cost, factor, lost_after=math.inf):
        super().__init__(lambda *cell: lambda tile: factor * cost(*cell)(tile))
        self.lost_after = lost_after

    def ask(self, request, kind, patience_s):
        if len(self.asked) > self.lost_after:
            raise InputError("it is gone")
        return super().ask(request, kind, patience_s)


def test_several_gpus_share_the_screening_and_one_times_the_layers():
    bests = {"up": near(block_n=128, block_k=256), "down": near(block_n=256, split_k=4)}
    workers = [Slower(lambda _, part: bests[part], *own) for own in ((1,), (0.7,), (1.4,), (1, 12))]
    losses = []
    (only,), journal, ended = tuned(Pool(workers, Journal(Path()), losses.append))

    assert ended and losses == ["it is gone"]
    assert [bests[part](DEFAULT | tile_for(part, only.config)) for part in bests] == [1, 1]
    for part, cost in bests.items():
        for us, config in journal.ranked(2, part):
            assert us == pytest.approx(cost(DEFAULT | tile_for(part, config)), rel=0.02)
    screens = [sum(isinstance(r, p.Screen) for r in worker.asked) for worker in workers[:3]]
    assert min(screens) > max(screens) / 2
    assert all(isinstance(r, p.Screen | p.Compile) for worker in workers[1:] for r in worker.asked)


def test_the_same_search_goes_on_in_its_run_until_it_is_complete(monkeypatch):
    workers = Workers(OPENED, [Formula(lambda *_: near(block_n=128))])
    monkeypatch.setattr(searching, "worker_here", lambda *_: nullcontext(workers))
    subject, said = Subject(family_named("matmul_ogs"), SHAPE, (2,), ()), []
    cut_short, resumed, new = (
        searching.search(subject, searching.Options(budget_s, False, "", ()), None, said.append)[0]
        for budget_s in (0, math.inf, 0)
    )
    assert cut_short == resumed != new
    assert {f"Going on in {resumed}", "Timing whole layers: 0 of 1 done"} <= set(said)
