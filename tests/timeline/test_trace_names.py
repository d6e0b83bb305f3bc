import pytest

from stallscope.engines.annotations import Batch, read_batch
from stallscope.timeline.trace.names import Family, family_of, label_of, tile_of, types_of


@pytest.mark.parametrize(
    ("name", "family", "tile", "types"),
    [
        (
            "_matmul_ogs_NNT_bf16xbf16xmxfp4_32x256x128x1_swiglu",
            "EXPERTS",
            (32, 256, 128),
            "bf16 mxfp4",
        ),
        ("nvjet_sm90_tst_128x8_64x12_4x1_v_bz_TNT", "MATMUL", (128, 8, 64), "bf16 fp32"),
        (
            "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize64x256x8_stage3",
            "MATMUL",
            (64, 256, 8),
            "fp32",
        ),
        (
            "Cijk_Alik_Bljk_BBS_BH_Bias_UserArgs_MT448x32x64_MI16x16x1",
            "MATMUL",
            (448, 32, 64),
            "bf16 fp32",
        ),
        (
            "ampere_bf16_s16816gemm_bf16_128x64_ldg8_f2f_stages_32x4_tn",
            "MATMUL",
            (128, 64, 32),
            "bf16",
        ),
        ("volta_sgemm_128x32_nn", "MATMUL", (128, 32), "fp32"),
        (
            "void cutlass::Kernel2<cutlass_80_tensorop_f16_s16816gemm_64x64_64x4_tn>(P)",
            "MATMUL",
            (64, 64, 64),
            "fp16",
        ),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>(int)", "COLLECTIVE", (), "bf16"),
        ("void flash::flash_fwd_kernel<cutlass::half_t>(Params)", "ATTENTION", (), "fp16"),
        ("triton_red_fused_add_all_reduce_rms_norm_0", "REDUCTION", (), ""),
        ("triton_poi_fused_mul_unified_attention_1", "ELEMENTWISE", (), ""),
        ("void at::native::vectorized_gather_kernel<16, long>(char*)", "GATHER", (), ""),
        ("_own_kernel", "OTHER", (), ""),
    ],
)
def test_a_kernels_name_is_decoded(name, family, tile, types):
    assert family_of(name, is_copy=False) is Family[family]
    assert (tile_of(name), " ".join(types_of(name))) == (tile, types)


def test_a_template_is_labelled_by_its_function():
    name = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<int> >(int)"
    assert label_of(name) == "vectorized_elementwise_kernel<FillFunctor>"


@pytest.mark.parametrize(
    ("annotation", "batch"),
    [
        ("execute_context_7(3584)_generation_1(1)", Batch(3584, 1)),
        ("execute_context_1(888_788544)_generation_0(0)", Batch(888, 0)),
        ("execute_4_context_0(sq0sk0sqsq0sqsk0)_generation_4(sq4sk90sqsq4sqsk90)", Batch(0, 4, 90)),
        ("step[DECODE bs=63]", Batch(0, 63)),
        ("step[EXTEND bs=2 toks=2358 c_sq=2358]", Batch(2358, 0)),
        ("ProfilerStep#3", None),
    ],
)
def test_an_engines_annotation_gives_its_batch(annotation, batch):
    assert read_batch(annotation) == batch
