from mock_server import MockServer
from stallscope import Load, diagnose
from stallscope.observe.dcgm import read_counters
from stallscope.run.tables import GpuCounters

PAGE = b"""# TYPE DCGM_FI_PROF_DRAM_ACTIVE gauge
DCGM_FI_PROF_DRAM_ACTIVE{gpu="0",UUID="GPU-a",modelName="NVIDIA L4"} 0.25
DCGM_FI_PROF_DRAM_ACTIVE{gpu="1",UUID="GPU-b",modelName="NVIDIA L4"} 0.75
DCGM_FI_PROF_PCIE_TX_BYTES{gpu="0",UUID="GPU-a",modelName="NVIDIA L4"} 3e6
DCGM_FI_PROF_PCIE_RX_BYTES{gpu="0",UUID="GPU-a"} 9223372036854775794
DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-a"} 97
"""


def test_only_the_servers_gpus_are_read_under_their_own_index():
    assert read_counters(PAGE, {"GPU-a": 3}, 5) == [
        GpuCounters(5, 3, "dcgm", -1, -1, 0.25, 3e6, -1)
    ]


def test_an_exporter_is_read_without_the_servers_key(mock):
    with MockServer() as exporter:
        exporter.pages["/metrics"] = PAGE
        url, load = f"{exporter.url}/metrics", Load(duration=3.5)
        diagnosis = diagnose(mock.url, load, dcgm=url, api_key="secret", html=False)
    assert diagnosis.gpu.dram_share == 0.75
    assert exporter.page_headers and not any("Authorization" in h for h in exporter.page_headers)


def test_an_exporter_without_the_fields_is_not_seen(mock):
    diagnosis = diagnose(mock.url, Load(duration=1.5), dcgm=mock.url, html=False)
    assert any("DCGM_FI_PROF_DRAM_ACTIVE" in line for line in diagnosis.not_seen)
