"""Reloads a layer's scales in each of vLLM's ways, with its own code and layouts, on the CPU."""

import sys
from importlib.resources import files
from types import SimpleNamespace as Bag
from unittest.mock import MagicMock

import torch
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import store_params_in_triton
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.reload import direct, layerwise

from stallscope.tuning.families.ogs.layouts import Copies, with_layouts
from stallscope.tuning.reloads import Reloads

WARPS = (2, 4)


def swizzle(values, scales):
    from triton_kernels.tensor import convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout

    return (
        values,
        None,
        convert_layout(wrap_torch_tensor(scales.mT), HopperMXScaleLayout, mx_axis=1),
    )


def laid_out(scales, warps):
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout

    padded = torch.nn.functional.pad(scales, (0, 6, 0, 192)).mT
    return HopperMXScaleLayout(padded.shape, 1, warps).swizzle_data(padded)


class Method(QuantizeMethodBase):
    create_weights = apply = None

    def __init__(self, copies):
        self.copies = copies

    def process_weights_after_loading(self, layer):
        *_, self.scales = self.copies.load(swizzle, None, layer.scales, WARPS)
        store_params_in_triton(layer, scales=self.scales)


def random_scales():
    return torch.randint(256, (3, 320, 10), dtype=torch.uint8)


def in_place(layer, worker, scales):
    direct.begin_direct_reload(layer)
    layer.scales.data.copy_(scales)
    layer.quant_method.process_weights_after_loading(layer)


def by_layer(layer, worker, scales):
    layerwise.initialize_layerwise_reload(layer)
    layer.scales.weight_loader(layer.scales, scales)


def already_laid_out(layer, worker, scales):
    worker.reload_weights()
    layer.scales.data.copy_(with_layouts(swizzle, None, scales, WARPS)[2].data)


def check(reload):
    worker, layer = MagicMock(), torch.nn.Module()
    layer.scales = torch.nn.Parameter(random_scales(), requires_grad=False)
    method = layer.quant_method = Method(Copies(Reloads(worker)))
    layerwise.record_metadata_for_reloading(layer)
    direct.record_checkpoint_layout(layer)
    method.process_weights_after_loading(layer)
    worker.compile_or_warm_up_model()
    in_graphs = {warps: one.data for warps, one in method.scales.layouts.items()}
    for scales in (random_scales(), random_scales()):
        reload(layer, worker, scales)
        worker.model_runner.execute_model(Bag(total_num_scheduled_tokens=1))
        for warps in (*WARPS, 8):
            assert in_graphs[warps].equal(laid_out(scales, warps)), (reload, warps)
            eager = method.scales.layouts[warps].data
            assert eager.equal(in_graphs[warps]), (reload, warps)
            assert reload is by_layer or eager.data_ptr() == in_graphs[warps].data_ptr()
    print(reload.__name__)


if __name__ == "__main__":
    # The layouts are plain PyTorch, but their package imports Triton, which a CPU build lacks.
    for name in ("", ".language", ".tools.tensor_descriptor", ".tools.ragged_tma"):
        sys.modules[f"triton{name}"] = MagicMock()
    sys.modules["triton_kernels.target_info"] = MagicMock()
    sys.path.append(str(files("vllm") / "third_party"))
    for way in (in_place, by_layer, already_laid_out):
        check(way)
