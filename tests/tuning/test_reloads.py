import os
import subprocess
from pathlib import Path
from types import SimpleNamespace as Bag
from unittest.mock import MagicMock

import pytest

from stallscope.tuning.reloads import Reloads

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("way", ["reload_weights", "finish_weight_update", None])
def test_new_weights_are_followed_once_before_the_next_step_with_tokens(way):
    worker, events = MagicMock(), []
    worker.model_runner.execute_model = lambda step: events.append(step.total_num_scheduled_tokens)
    reloads = Reloads(worker)
    reloads.follow(lambda: events.append("refresh"))
    reloads.note()
    worker.compile_or_warm_up_model()
    for tokens in (1, 0, 2, 3):
        if not tokens:
            getattr(worker, way)() if way else reloads.note()
        worker.model_runner.execute_model(Bag(total_num_scheduled_tokens=tokens))
    assert events == [1, 0, "refresh", 2, 3]


@pytest.mark.engines
def test_graphs_get_the_new_scales_however_vllm_reloads():
    command = ROOT / ".venv-vllm/bin/python", Path(__file__).with_name("reloading.py")
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.stdout.split()[-3:] == ["in_place", "by_layer", "already_laid_out"], done.stderr
