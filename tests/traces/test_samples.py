import json

import numpy as np
import pytest

from stallscope.run.probe_tables import Kernel
from stallscope.run.reader import read_trace_run
from stallscope.traces.importing import import_traces
from support import SAMPLES

EXPECTED = [
    pytest.param(listing.parent / name, expected, id=name)
    for folder in ("public-traces", "vllm-0.26.0-gpu")
    if (listing := SAMPLES / folder / "expected.json").exists()
    for name, expected in json.loads(listing.read_text()).items()
]


def busy_ns(kernels):
    total_ns, reached_ns = 0, {}
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        start_ns = max(kernel.start_ns, reached_ns.get(kernel.device, 0))
        total_ns += max(kernel.end_ns - start_ns, 0)
        reached_ns[kernel.device] = max(kernel.end_ns, start_ns)
    return total_ns


@pytest.mark.parametrize(("file", "expected"), EXPECTED)
def test_a_sample_gives_its_known_figures_to_the_nanosecond(tmp_path, file, expected):
    import_traces([file], tmp_path / "run")
    run = read_trace_run(tmp_path / "run")
    computing = run.column(Kernel, "copied_bytes") < 0
    assert computing.sum() == expected["kernels"]
    assert busy_ns(run.rows(Kernel)) == round(expected["gpu_busy_us"] * 1000)
    assert not any(file.cut_short or file.skipped_events for file in run.manifest.files)
    if expected["kernels"]:
        codes, names = run.names(Kernel, "name")
        durations_ns = run.column(Kernel, "end_ns") - run.column(Kernel, "start_ns")
        totals_ns = np.bincount(codes[computing], durations_ns[computing])
        assert names[totals_ns.argmax()] == expected["top_kernel"]
        assert totals_ns.max() == round(expected["top_kernel_us"] * 1000)
