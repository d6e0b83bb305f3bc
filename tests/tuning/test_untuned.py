"""`slow-kernel` against the decode kernel, on vLLM's default for gpt-oss-20b at 8 streams.

The recording keeps its last 8 requests, and the experts' and dense kernels of a few steps.
"""

import pytest
from msgspec.structs import replace

from stallscope import analyse
from stallscope.run.catalogue import TABLES
from stallscope.run.probe_tables import Kernel
from stallscope.run.reader import read_run
from stallscope.run.writer import RunWriter
from support import causes, unpack

# 618 ms a request, against 468 ms in a server beside it that had the kernel.
MEASURED_SPEEDUP = 1.32


def test_the_default_is_priced_at_what_the_kernel_gained(tmp_path):
    (finding,) = analyse(unpack("untuned-h200", tmp_path), html=False).findings
    assert finding.cause == "slow-kernel" and "`stallscope tune`" in finding.advice
    assert finding.predicted_speedup == pytest.approx(MEASURED_SPEEDUP, rel=0.05)


@pytest.mark.parametrize(
    ("old", "new", "share", "gpu"),
    [
        # As fast as at one token, since all tokens go to the same experts.
        ("", "", 0.38, "H200"),
        ("16x256x128x1", "16x128x128x1", 1, "H200"),
        ("_matmul_ogs_NNT_bf16xbf16xmxfp4_16x256x128x1", "matmul_ogs_stallscope_decode", 1, "H200"),
        ("_swiglu", "", 1, "H200"),
        ("", "", 1, "H20-3e"),
        ("", "", 1, "MI300X"),
    ],
)
def test_where_the_kernel_is_no_gain_nothing_is_found(tmp_path, old, new, share, gpu):
    run = read_run(unpack("untuned-h200", tmp_path))
    hardware = replace(run.manifest.hardware, gpus=(gpu,))
    writer = RunWriter(tmp_path / "edited", replace(run.manifest, hardware=hardware))
    for row in (row for table in TABLES for row in run.rows(table)):
        if isinstance(row, Kernel) and "matmul_ogs" in row.name:
            end_ns = row.start_ns + int(share * (row.end_ns - row.start_ns))
            row = replace(row, name=row.name.replace(old, new), end_ns=end_ns)
        writer.emit(row)
    writer.close(run.manifest.ending)
    diagnosis = analyse(tmp_path / "edited", html=False)
    assert not causes(diagnosis) and "slow-kernel" in [one.cause for one in diagnosis.ruled_out]
