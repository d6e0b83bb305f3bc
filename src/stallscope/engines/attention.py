"""The attention back ends whose names are stored. Any other becomes `other`."""

OTHER = "other"
_ATTENTION_BACKENDS = (
    "aiter ascend cpu_attn cutlass_mla fa3 fa4 flash_attn flash_attn_mla flashinfer "
    "flashinfer_mla flashmla flashmla_sparse flex_attention intel_amx nsa rocm_aiter_fa "
    "rocm_aiter_mla rocm_attn torch_native torch_sdpa tree_attn triton triton_attn triton_mla "
    "trtllm_mha trtllm_mla xformers"
)


def attention_backend(name: str) -> str:
    name = name.lower().removesuffix("_vllm_v1").replace(" ", "_")
    return name if name in _ATTENTION_BACKENDS.split() else OTHER
