"""Measures healthy servers, and fits `floors/calibration.toml` to them.

python benchmarks/calibrate.py record OUT_DIR ENGINE [MODEL_DIR]   # llama.cpp, vllm or sglang
python benchmarks/calibrate.py fit DIR...                          # any runs of healthy servers
"""

import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import tomli_w
from scipy.optimize import least_squares

from stallscope import Load, diagnose
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.engines.stages import MODEL
from stallscope.floors.calibration import Factors, expected_terms
from stallscope.lab import servers
from stallscope.lab.convert import write_gguf
from stallscope.lab.downloads import fetch_model_files
from stallscope.lab.processes import keeping_off_spare_cpu, spare_cpu
from stallscope.run.reader import read_run
from stallscope.timeline.costs.expected import Expected
from stallscope.timeline.costs.phases import decode_steps
from stallscope.timeline.costs.suspects import changed_in

ROOT = Path(__file__).parents[1]
# Streams, prompt tokens, output tokens.
LOADS = [(1, 16, 32), (4, 16, 24), (1, 600, 24), (2, 100, 24), (4, 200, 24)]


def command_for(engine, model, scratch):
    if engine == "llama.cpp":
        write_gguf(model, scratch / "model.gguf")
        return servers.llama_command(model=scratch / "model.gguf")
    program = ROOT / f".venv-{engine}/bin/{engine}"
    command = servers.vllm_cpu_command(program)
    if engine == "sglang":
        command = servers.sglang_cpu_command(program, scratch)
    return [str(model) if word == str(fetch_model_files()) else word for word in command]


def record(out, engine, model=None):
    model = Path(model or fetch_model_files())
    with tempfile.TemporaryDirectory() as scratch:
        command = command_for(engine, model, Path(scratch))
        with servers.serve(command, cpus={spare_cpu()}, probed=True) as server:
            for streams, prompt, output in LOADS:
                load = Load(
                    concurrency=streams, requests=streams, input_tokens=prompt, output_tokens=output
                )
                name = f"{engine}-{model.name[:8]}-{streams}-{prompt}"
                with keeping_off_spare_cpu():
                    print(name, diagnose(server.url, load, out=Path(out, name), html=False).verdict)


def fit(*directories):
    """Prints their references. Each factor is fitted to relative errors, and is not negative.

    A GPU's host is fitted to the runs that measured its speed, and scaled to `host_work_us`.
    """
    found = defaultdict(list)
    for file in sorted(f for folder in directories for f in Path(folder).rglob("manifest.json")):
        seen = Analysis(read_run(file.parent), "").seen
        if seen and not isinstance(expectation := seen.account.expectation, str):
            on_gpu, manifest = expectation.reference.on_gpu, seen.run.manifest
            maker = "" if on_gpu else re.match(r"\w+", manifest.hardware.cpu_model)[0]
            found[manifest.server.engine, on_gpu, maker].append(seen)
    fitted = [_reference(*key, runs) for key, runs in found.items()]
    print(tomli_w.dumps({"reference": fitted}), end="")


def _reference(engine, on_gpu, cpu_maker, runs):
    hardware = [seen.run.manifest.hardware for seen in runs]
    devices = sorted({one.gpus[0] if on_gpu else one.cpu_model for one in hardware})
    sizes = sorted({round(seen.run.manifest.model.parameters / 1e9, 2) for seen in runs})
    recorded = [seen.run for seen in runs if seen.run.manifest.server.options is not None]
    options = set.intersection(*(set(map(str, changed_in(run))) for run in recorded))
    reference = {
        "engine": engine,
        "on_gpu": on_gpu,
        "cpu_maker": cpu_maker,
        "measured_on": f"{len(runs)} runs on {', '.join(devices)}, models of {sizes} billion",
        "options": sorted(options),
        "decode": _factors(runs, 0, on_gpu),
        "prefill": _factors(runs, 1, on_gpu),
    }
    if on_gpu:
        reference["host_work_us"] = runs[0].account.expectation.reference.host_work_us
    return reference | ({"weight_bits": 8, "few_tokens": 64} if engine == "llama.cpp" else {})


def _factors(runs, phase, on_gpu):
    names = Factors.__struct_fields__[:-1]
    costs = [(seen, seen.account.phases[phase]) for seen in runs]
    costs = [(seen, cost) for seen, cost in costs if cost.expected and cost.seconds]

    def errors(values):
        factors, each = Factors(*values), []
        for seen, cost in costs:
            sequences = 0 if phase else decode_steps(seen.timeline)[1]
            layers = seen.run.manifest.model.layers
            slowness = seen.account.expectation.host_slowness
            own = factors.on_host(slowness or 1)
            terms = expected_terms(own, cost.expected.floors, layers, sequences, on_gpu=on_gpu)
            if cost.device_s is not None and not phase:
                during = seen.probed.during & seen.probed.batches.decoding
                host_s = float(np.median(seen.probed.losses.host_s[during]))
                each += [terms.device / cost.device_s] + [terms.host / host_s] * bool(
                    slowness and host_s > cost.device_s
                )
            elif cost.device_s is not None and seen.timeline.prefill_floor_s > cost.seconds:
                each.append(terms.host / seen.timeline.prefill_floor_s)
            else:
                each.append(Expected(None, terms, on_gpu).seconds / cost.seconds)
                if not on_gpu and "elementwise" in cost.terms_s:
                    each += [
                        1 + (getattr(terms, term) - cost.terms_s.get(term, 0)) / cost.seconds
                        for term in ("matmul", "attention", "elementwise")
                    ]
                    in_model_s = sum(cost.terms_s.get(stage, 0) for stage in MODEL)
                    each.append((terms.host + in_model_s) / cost.seconds)
        # What the runs cannot tell apart stays near the start.
        return np.append(np.log(np.clip(each, 1e-3, None)), 0.02 * np.log((values + 1e-3) / start))

    start = np.array(
        [1.3, 2, 2, 0.01 if on_gpu else 0.5, 0.03, 25 if phase and on_gpu else 2, 0.05]
    )
    # The runs have few sequences and mostly short contexts, which alone would allow any factor.
    least = [on_gpu, 1.2 if on_gpu else 0.6, 1, 0, 0, 0, 0]
    most = [np.inf, np.inf, 3 if on_gpu else np.inf, *[np.inf] * 4]
    values = least_squares(errors, start, bounds=(least, most), loss="soft_l1", f_scale=0.1).x
    values[[names.index("batching"), -1]] *= not phase
    worst = np.exp(errors(values)[: -len(start)])
    print(
        f"{len(costs)} runs: expected over measured {worst.min():.2f} to {worst.max():.2f}",
        file=sys.stderr,
    )
    fitted = dict(zip(names, values, strict=True))
    if phase and on_gpu:
        # A short prompt's prefill is nothing else.
        each_s = [
            seen.timeline.prefill_floor_s / seen.run.manifest.model.layers / slowness
            for seen in runs
            if (slowness := seen.account.expectation.host_slowness)
        ]
        fitted |= {"host_ms": 0, "launch_ms": 1000 * np.median(each_s)}
    return {name: float(f"{value:.3g}") for name, value in fitted.items()}


if __name__ == "__main__":
    {"record": record, "fit": fit}[sys.argv[1]](*sys.argv[2:])
