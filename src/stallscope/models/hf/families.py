"""The architectures that are understood, by `model_type`, and how they differ from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Family:
    # What transformers assumes for a field that the config leaves out.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # False if only the headers can tell the weights.
    has_layout: bool = True
    gated_mlp: bool = True
    norms: int = 2
    norm_bias: bool = False
    qk_norm: Literal["each-head", "all-heads"] | None = None
    gated_attention: bool = False
    sinks: bool = False
    output_bias: bool = False
    # Learned positions have this many rows more than the longest context.
    extra_positions: int | None = None
    # With `use_sliding_window`, only the layers from `max_window_layers` on have a sliding window.
    late_windows: bool = False

    def given(self, **defaults: object) -> "Family":
        return replace(self, defaults={**self.defaults, **defaults})


_LLAMA = Family()
_MISTRAL = _LLAMA.given(num_key_value_heads=8)
_QKV_BIAS = {"attention_bias": True, "attention_out_bias": False}
_QWEN2 = Family(late_windows=True).given(use_sliding_window=False, **_QKV_BIAS)
_QWEN3_MOE = Family(qk_norm="each-head").given(use_sliding_window=False)
_QWEN3 = replace(_QWEN3_MOE, late_windows=True).given(head_dim=128)
_QWEN3_NEXT = replace(_QWEN3_MOE, gated_attention=True).given(
    head_dim=256, full_attention_interval=4
)
_GEMMA = _LLAMA.given(head_dim=256, tie_word_embeddings=True)
_GEMMA2 = replace(_GEMMA, norms=4).given(sliding_window=4096, sliding_window_pattern=2)
_GEMMA3 = replace(_GEMMA2, qk_norm="each-head").given(
    sliding_window_pattern=6, num_attention_heads=8, num_key_value_heads=4, vocab_size=262_208
)
_DEEPSEEK = _LLAMA.given(kv_lora_rank=512, q_lora_rank=1536)
_CLASSIC = Family(gated_mlp=False, norm_bias=True).given(attention_bias=True, mlp_bias=True)
_OLMO2 = Family(qk_norm="all-heads")
_FROM_HEADERS = Family(has_layout=False)

FAMILIES = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "phi3": _LLAMA,
    "smollm3": _LLAMA.given(tie_word_embeddings=True, use_sliding_window=False),
    "llama4_text": _LLAMA.given(head_dim=128, n_shared_experts=1, attention_chunk_size=8192),
    "mistral": _MISTRAL.given(sliding_window=4096),
    "ministral": _MISTRAL.given(sliding_window=4096),
    "ministral3": _MISTRAL.given(head_dim=128),
    "mixtral": _MISTRAL,
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_vl_text"), _QWEN2),
    **dict.fromkeys(("qwen2_5_vl", "qwen2_5_vl_text"), _QWEN2),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), _QWEN3),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text"), _QWEN3_MOE),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_NEXT),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma4_text": replace(_GEMMA3, has_layout=False).given(
        global_head_dim=512, sliding_window=512
    ),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), _DEEPSEEK),
    "glm4_moe_lite": _DEEPSEEK.given(first_k_dense_replace=1),
    "glm4": Family(norms=4).given(head_dim=128, **_QKV_BIAS),
    "glm4_moe": Family(qk_norm="each-head").given(use_qk_norm=False, attention_out_bias=False),
    "gpt_oss": Family(sinks=True).given(
        head_dim=64,
        attention_bias=True,
        mlp_bias=True,
        sliding_window=128,
        sliding_window_pattern=2,
    ),
    "minimax_m2": _OLMO2.given(head_dim=128),
    "olmo2": _OLMO2,
    "olmoe": _OLMO2,
    "olmo3": _OLMO2.given(sliding_window=4096, sliding_window_pattern=4),
    "cohere2": Family(norms=1).given(tie_word_embeddings=True, sliding_window_pattern=4),
    "seed_oss": _LLAMA.given(head_dim=128, **_QKV_BIAS),
    "gpt2": replace(_CLASSIC, extra_positions=0).given(tie_word_embeddings=True),
    "opt": replace(_CLASSIC, extra_positions=2).given(tie_word_embeddings=True),
    "gpt_neox": _CLASSIC,
    "phi": replace(_CLASSIC, norms=1, output_bias=True),
    "starcoder2": _CLASSIC.given(tie_word_embeddings=True),
    "granitemoehybrid": _FROM_HEADERS,
    "nemotron_h": _FROM_HEADERS.given(mamba_ssm_dtype="float32"),
}
