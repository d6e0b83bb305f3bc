"""Compares the points of `measure.py` with what `predict` makes of the fitted run.

python benchmarks/predicting/score.py OUT/dense [--fit OTHER/dense/fit --device H200] [--each]
python benchmarks/predicting/score.py OUT/llama.cpp --diagnosed
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np

from stallscope import Load
from stallscope.workflows.simulated.setup import Changes, demand_of, prepare, read_basis

FIGURES = (
    "e2e_ms.mean",
    "tpot_ms.mean",
    "ttft_ms.mean",
    "e2e_ms.p99",
    "tpot_ms.p99",
    "ttft_ms.p99",
)


def errors_of(basis, point, **changes):
    """For each figure: the error, and whether the interval held the measurement."""
    limits = {name: point[name] for name in ("slots", "batch_tokens", "kv_tokens")}
    if "routing" in point:
        limits |= {"replicas": 2, "routing": point["routing"]}
    predictor, wanted = prepare(basis, Load(**point["load"]), Changes(**limits, **changes))
    stage = predictor.stage(demand_of(predictor, wanted, wanted.plan.workload.stages[0]), None)
    found = {}
    for name in FIGURES:
        metric, statistic = name.split(".")
        measured, bounds = point[metric][statistic], stage.intervals[name]
        found[name] = (
            getattr(getattr(stage, metric), statistic) / measured - 1,
            bounds.low <= measured <= bounds.high,
        )
    return found


def read_points(folder, shared=False, replicated=False):
    points = map(json.loads, (folder / "points.jsonl").read_text().splitlines())
    short = (point for point in points if "slo" not in point["load"])
    short = (point for point in short if ("routing" in point) == replicated)
    return [point for point in short if ("prefix_tokens" in point["load"]) == shared]


def host_speed_of(points, fitted_beside):
    now, before = (np.mean([p["host_work_us"] for p in each]) for each in (points, fitted_beside))
    print(f"The host's work took {now:.0f} µs, and {before:.0f} where the fit was made")
    return float(before / now)


def print_greatest_rate(basis, folder):
    points = map(json.loads, (folder / "points.jsonl").read_text().splitlines())
    if long := sorted((p for p in points if "slo" in p["load"]), key=lambda p: p["load"]["rate"]):
        predictor, wanted = prepare(basis, Load(**long[0]["load"] | {"seed": None}), Changes())
        slo = wanted.plan.workload.slo
        print(f"  The greatest rate: {predictor.greatest_rate(slo):.3g} predicted")
        for point in long:
            _, same = prepare(basis, Load(**point["load"]), Changes())
            share = predictor.server.serve(same.demand(same.plan.workload.stages[0])).within(slo)
            print(
                f"  At {point['load']['rate']:.3g}, {point['goodput']['share']:.0%} of "
                f"{point['requests']['ok']} met the SLO; simulated, {share:.0%}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--host-speed", action="store_true", help="with --fit")
    parser.add_argument("--diagnosed", action="store_true", help="fit on each run of diagnose")
    parser.add_argument("--each", action="store_true")
    parser.add_argument("--shared", action="store_true", help="the points with shared prefixes")
    parser.add_argument("--replicated", action="store_true", help="the points of two replicas")
    parser.add_argument("--longest-gap-ms", type=float, help="leave out points with a longer stall")
    options = parser.parse_args()
    fits = [options.fit or options.folder / "fit"]
    if options.diagnosed:
        fits = sorted((options.folder / "diagnosed").iterdir())
    bases, every = list(map(read_basis, fits)), []
    points = read_points(options.folder, options.shared, options.replicated)
    changes = {"device": options.device}
    if options.host_speed:
        changes["host_speed"] = host_speed_of(points, read_points(options.fit.parent))
    for basis, point in itertools.product(bases, points):
        if options.longest_gap_ms and point["longest_gap_ms"] > options.longest_gap_ms:
            continue
        every.append(found := errors_of(basis, point, **changes))
        if options.each:
            load = point["load"]
            level = f"{load['rate']}/s" if "rate" in load else load["concurrency"]
            shape = f"{point['setup']} {load['input_tokens']} {load['output_tokens']} {level}"
            shape += f" {point.get('host_work_us', '')} µs"
            print(
                f"{shape:44}", *(f"{e:+6.0%}{' ' if held else '!'}" for e, held in found.values())
            )
    print(f"{options.folder.name}: {len(every)} points. Median error, p90, bias, in interval")
    for name in FIGURES:
        errors, held = np.array([found[name] for found in every]).T
        middle, high = np.quantile(abs(errors), [0.5, 0.9])
        print(f"  {name:13} {middle:6.1%} {high:6.1%} {np.median(errors):+6.1%} {held.mean():5.0%}")
    if not (options.fit or options.diagnosed):
        print_greatest_rate(bases[0], options.folder)


if __name__ == "__main__":
    main()
