import json

import numpy as np
import pytest

from stallscope.run.probe_tables import Kernel
from support import sample


def busy_ns(kernels):
    total_ns, reached_ns = 0, {}
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        start_ns = max(kernel.start_ns, reached_ns.get(kernel.device, 0))
        total_ns += max(kernel.end_ns - start_ns, 0)
        reached_ns[kernel.device] = max(kernel.end_ns, start_ns)
    return total_ns


@pytest.mark.parametrize("folder", ["public-traces", "vllm-0.26.0-gpu"])
def test_a_sample_gives_its_known_figures_to_the_nanosecond(imported, folder):
    listed = json.loads(sample(f"{folder}/expected.json").read_text())
    assert len(listed) >= 3
    for name, expected in listed.items():
        assert_figures(imported(sample(f"{folder}/{name}")), expected)


def assert_figures(run, expected):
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
