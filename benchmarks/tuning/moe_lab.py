"""A vLLM plugin for the tuning benchmarks: weights that use all experts, and a bad tile.

vLLM's dummy weights leave MXFP4 experts at zero and send all tokens to the same few experts, so
neither the speed nor the answers of such a server would say anything of its kernels.
"""

import dataclasses
import json
import os
import tempfile
from pathlib import Path

BAD_TILE = "MOE_LAB_BAD_TILE"

_EMBEDDING_SD, _LOGIT_SD = 8.0, 2.0
_SCALES = (119, 122)


def install():
    """For the processes that this one starts."""
    site = Path(tempfile.mkdtemp())
    (info := site / "moe_lab-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: moe-lab\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nmoe_lab = moe_lab:register\n")
    (site / "moe_lab.py").symlink_to(Path(__file__).resolve())
    os.environ["PYTHONPATH"] = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])


def register():
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    def init_and_hook_loader(wrapper):
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        init_device(wrapper)
        DummyModelLoader.load_weights = _load_spread_weights

    WorkerWrapperBase.init_device = init_and_hook_loader
    if tile := os.environ.get(BAD_TILE):
        _force_tile(json.loads(tile))


def _load_spread_weights(loader, model, config):
    import torch

    draws = torch.Generator("cuda").manual_seed(0)
    for name, parameter in model.named_parameters():
        values = parameter.data
        if values.dtype == torch.uint8:
            own = _without_padding(name, values.zero_(), config.hf_config)
            limits = _SCALES if "scale" in name else (0, 256)
            own.copy_(own.new_empty(own.shape).random_(*limits, generator=draws))
        elif "norm" in name:
            values.fill_(1)
        elif "embed" in name:
            values.normal_(0, _EMBEDDING_SD, generator=draws)
        elif not name.endswith("weight"):
            values.zero_()
        else:
            size = _LOGIT_SD if "lm_head" in name else 1
            values.normal_(0, size / values.shape[-1] ** 0.5, generator=draws)


def _without_padding(name, values, config):
    """Back ends pad the experts differently, and must all draw the same weights."""
    hidden, inner = config.hidden_size, config.intermediate_size
    rows, depth = (2 * inner, hidden) if "w13" in name else (hidden, inner)
    return values[:, :rows, : depth // (32 if "scale" in name else 2)]


def _force_tile(tile):
    """As if Triton chose this tile for every small batch."""
    from vllm.utils.import_utils import import_triton_kernels

    import_triton_kernels()
    from triton_kernels.matmul_ogs_details import opt_flags

    choose = opt_flags.make_default_opt_flags_nvidia

    def choose_badly(*arguments):
        flags = choose(*arguments)
        return dataclasses.replace(flags, **tile) if flags.block_m == 16 else flags

    opt_flags.make_default_opt_flags_nvidia = choose_badly
