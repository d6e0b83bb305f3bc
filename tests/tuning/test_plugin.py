"""The plugin, in stand-ins that have the names and signatures of vLLM's releases."""

import enum
import sys
from pathlib import Path
from types import SimpleNamespace as Bag
from unittest.mock import MagicMock

import numpy as np
import pytest
from msgspec.structs import replace

from stallscope import InputError, tune
from stallscope.run.tuning import Range, Shape, Table, Target
from stallscope.tuning import TABLE_VARIABLE, messages, plugin
from stallscope.tuning.tables import write_table

TARGET = Target("matmul_ogs", "H200", {"vllm": "0.36.0"}, Shape(32, 4, 2880, 2880, "mxfp4"))
EXPERTS = "vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe"
LOADER = "vllm.model_executor.layers.fused_moe.oracle.mxfp4"
BASE = "vllm.v1.worker.worker_base"
KERNEL = "stallscope.tuning.families.decode.kernel"
OURS = tuple(
    f"stallscope.tuning.families.{name}" for name in ("ogs", "decode.b", "decode.d", "decode.s")
)
OTHERS = ["torch", "triton", "triton.language", "triton.runtime.jit", "triton_kernels.routing"]
OTHERS += ["triton_kernels.matmul_ogs", "triton_kernels.topk_details._topk_forward"]
OTHERS += ["triton_kernels.tensor", "triton_kernels.tensor_details.layout", "vllm"]
OTHERS += ["cuda.bindings", "triton.runtime.cache", "vllm.model_executor.layers.fused_moe.router"]
DECODE = {"decode.warps": 15, "decode.stages": 4}
OLD, NEW = {"use_legacy_triton_kernels": True}, {"triton_kernels_version": "3.5.1"}


def forward(
    hidden_states, w1, w2, gating_output, topk, renormalize, quant_config=None, expert_map=None
):
    return "default"


@pytest.fixture
def start(monkeypatch):
    """Takes a server as far as its device, and gives its modules and its worker."""

    def started(marks=NEW, backend="auto", target=TARGET, config=None, **modules):
        class Wrapper:
            worker = MagicMock()
            worker.vllm_config.kernel_config.moe_backend = backend

            def init_device(self):
                pass

        experts = Bag(matmul_ogs=MagicMock(), triton_kernel_moe_forward=forward, **marks)
        loader = Bag(_swizzle_mxfp4=lambda values, scales, scale_kwidth=4: scale_kwidth)
        own = {EXPERTS: experts, LOADER: loader, BASE: Bag(WorkerWrapperBase=Wrapper)}
        for name, module in ({name: MagicMock() for name in OTHERS} | own | modules).items():
            monkeypatch.setitem(sys.modules, name, module)
        sys.modules["torch"].version.hip = None
        monkeypatch.setattr(plugin, "this_target", lambda _, shape: replace(target, shape=shape))
        write_table(Table(target=TARGET, table=(Range(1, 4, config or {"block_k": 64}),)), Path())
        monkeypatch.setenv(TABLE_VARIABLE, "table.json")
        matmul = experts.matmul_ogs
        plugin.install("table.json")
        Wrapper().init_device()
        return Bag(experts=experts, loader=loader, worker=Wrapper.worker, matmul=matmul)

    yield started
    plugin.install.cache_clear()
    for name in [name for name in sys.modules if name.startswith(OURS)]:
        del sys.modules[name]


def only_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


def project_up(server):
    options = {"gather_indx": 1, "fused_activation": 1, "precision_config": Bag(weight_scale=None)}
    weights = Bag(shape=(32, 2880, 5760))
    return server.experts.matmul_ogs([0], weights, None, Bag(n_expts_act=4), **options)


@pytest.mark.parametrize(("marks", "named"), [(OLD, {}), (NEW, {"scale_kwidth": 8})])
def test_each_release_loads_its_weights_with_its_own_arguments(start, capsys, marks, named):
    server = start(marks)
    assert server.experts.matmul_ogs is not server.matmul
    stored = server.loader._swizzle_mxfp4(Bag(shape=(8, 64, 32)), None, **named)
    assert stored == named.get("scale_kwidth", 4) and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({BASE: None}, "does not work in this vLLM"),
        ({LOADER: Bag()}, "_swizzle_mxfp4"),
        ({"marks": {"triton_kernels_version": "3.8"}}, "triton_kernels 3.5.1"),
        ({"target": replace(TARGET, versions={"vllm": "0.11.0"})}, "this is vllm 0.11.0"),
        ({"backend": "marlin"}, "back end 'marlin'"),
    ],
)
def test_what_does_not_fit_is_left_alone_with_one_line(start, capsys, given, cause):
    server = start(**given)
    server.worker.compile_or_warm_up_model()
    line = only_line(capsys)
    assert line.startswith(messages.REFUSED) and cause in line
    assert server.experts.matmul_ogs is server.matmul


def test_a_back_end_that_vllm_chose_itself_is_named(start, capsys):
    server = start()
    method = Bag(moe=None, mxfp4_backend=enum.Enum("Backend", "HUMMING").HUMMING)
    server.worker.get_model().modules.return_value = [Bag(), Bag(quant_method=method)]
    server.worker.compile_or_warm_up_model()
    assert only_line(capsys) == f"{messages.UNUSED}. vLLM chose the back end humming"


def test_weights_that_cannot_be_laid_out_load_as_they_are(start, capsys):
    server = start()
    for _ in range(2):
        assert server.loader._swizzle_mxfp4(Bag(shape=(32, 5760, 1440)), None) == 4
    assert only_line(capsys).startswith(messages.REFUSED)


def test_a_tile_that_does_not_launch_gives_way_to_the_default(start, capsys):
    server = start()
    server.matmul.side_effect = [RuntimeError("out of shared memory"), "first", "second"]
    assert [project_up(server), project_up(server)] == ["first", "second"]
    assert "out of shared memory" in only_line(capsys)


def run_layer(server, tokens, **named):
    arguments = [0] * tokens, Bag(shape=(32, 2880, 5760)), None, None, 4
    named = {"renormalize": True, "quant_config": None, "expert_map": None} | named
    return server.experts.triton_kernel_moe_forward(*arguments, **named)


@pytest.fixture
def kernel():
    module = MagicMock()
    module.kernel_for().return_value = "ours"
    return module


def test_the_decode_kernel_takes_its_range_and_no_more(start, capsys, kernel):
    server = start(config=DECODE, **{KERNEL: kernel})
    assert [run_layer(server, tokens) for tokens in (1, 4, 5)] == ["ours", "ours", "default"]
    assert only_line(capsys).startswith(f"{messages.CONFIRMED} 1 to 4 tokens")


@pytest.mark.parametrize("named", [{"renormalize": False}, {"expert_map": [0]}])
def test_the_decode_kernel_ignores_no_argument(start, capsys, kernel, named):
    server = start(config=DECODE, **{KERNEL: kernel})
    assert [run_layer(server, 1, **named) for _ in range(2)] == ["default"] * 2
    assert f"this server's {next(iter(named))}" in only_line(capsys)


def test_a_decode_kernel_that_does_not_compile_leaves_the_default(start, capsys, kernel):
    kernel.kernel_for.side_effect = RuntimeError("NVRTC_ERROR_COMPILATION")
    assert run_layer(start(config=DECODE, **{KERNEL: kernel}), 1) == "default"
    assert "NVRTC" in only_line(capsys)


@pytest.mark.parametrize(
    "flags",
    [
        ["--moe-backend", "marlin"],
        ["--moe-backend=triton", "--moe_backend=marlin"],
        ["--kernel-config.moe_backend", "marlin"],
        ["--kernel-config", '{"moe_backend": "marlin"}'],
    ],
)
def test_a_server_on_another_back_end_is_not_tuned(flags):
    with pytest.raises(InputError, match="back end 'marlin', and only triton"):
        tune("model", launch=["vllm", "serve", "model", *flags])


def test_the_dense_kernel_takes_only_its_matrix_and_its_range(start, capsys):
    calls = Bag(**dict.fromkeys(("mm", "addmm", "bias_addmm"), lambda *_, **__: "cuBLAS"))
    inductor = {"torch._inductor.kernel.mm": Bag()}
    inductor["torch._inductor.select_algorithm"] = Bag(extern_kernels=calls)
    torch = MagicMock(**{"cuda.get_device_properties.return_value.multi_processor_count": 132})
    building = {"stallscope.tuning.families.decode.building": MagicMock()}
    server = start(config={"dense.32x2880": 8}, torch=torch, **inductor, **building)
    multiply = sys.modules["stallscope.tuning.families.decode.dense"].multiply = MagicMock()

    def ran(tokens, rows=32, **factors):
        x, weights = np.zeros((tokens, 2880)), np.zeros((2880, rows))
        return calls.addmm("bias", x, weights, out="ours", **factors)

    assert ran(1) == "cuBLAS", "the experts may yet refuse the table"
    project_up(server)
    assert [ran(4, alpha=1), ran(5), ran(1, rows=64), ran(1, beta=2)] == ["ours"] + ["cuBLAS"] * 3
    assert only_line(capsys).startswith(f"{messages.CONFIRMED} 1 to 4 tokens: gemm_stallscope")
    multiply.side_effect = RuntimeError("no launch")
    assert [ran(1), ran(1)] == ["cuBLAS"] * 2 and only_line(capsys).startswith(messages.REFUSED)
