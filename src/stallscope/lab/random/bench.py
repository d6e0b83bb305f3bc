"""Times and diagnoses a load, with the request fields among some drawn settings."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stallscope.lab.processes import keeping_off_spare_cpu
from stallscope.lab.random.draws import Drawn
from stallscope.lab.scoring.trial import whole_stage
from stallscope.lab.servers import LabServer
from stallscope.load.options import Load
from stallscope.workflows.api import bench, diagnose


@dataclass(frozen=True)
class Bench:
    """Both return the mean time of a request. On a GPU, a launched server has a kernel window."""

    scratch: Path
    on_gpu: bool

    def time(self, server: LabServer, load: Load, settings: Sequence[Drawn] = ()) -> float:
        """Every server has answered before."""
        shutil.rmtree(out := self.scratch / "run", ignore_errors=True)
        with keeping_off_spare_cpu():
            load = replace(_with_fields(load, settings), warmup=0)
            result = bench(server.url, load, out=out, html=False)
        return whole_stage(result).e2e_ms.mean or 0.0

    def diagnose(
        self, server: LabServer, load: Load, settings: Sequence[Drawn], out: Path
    ) -> float:
        (log := self.scratch / "server.log").write_text(text := server.read_log())
        load, kernels = _with_fields(load, settings), "after" if self.on_gpu else None
        with keeping_off_spare_cpu():
            known = log if "\n" in text.strip() else None
            result = diagnose(server.url, load, log=known, kernels=kernels, out=out, html=False)
        return whole_stage(result).e2e_ms.mean or 0.0


def _with_fields(load: Load, settings: Sequence[Drawn]) -> Load:
    return replace(load, extra_body=dict(pair for one in settings for pair in one.fields) or None)
