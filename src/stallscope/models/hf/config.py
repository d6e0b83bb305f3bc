"""The fields of `config.json` that decide a step's cost, under one name each."""

from typing import Annotated, Any

import msgspec

from stallscope.errors import InputError
from stallscope.models.hf.families import FAMILIES, Family
from stallscope.models.store import MAX_LAYERS, Amount, Dimension, Store, checked, read_json

CONFIG_FILE = "config.json"

_MAX_BYTES = 16 * 2**20
_QUANTISATION_FILE = "hf_quant_config.json"
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SPELLINGS = {
    "hidden_size": ("n_embd",),
    "num_hidden_layers": ("n_layer",),
    "num_attention_heads": ("n_head",),
    "intermediate_size": ("n_inner", "ffn_dim"),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("experts_per_token", "top_k_experts"),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "attention_bias": ("qkv_bias", "use_bias", "enable_bias"),
    "mlp_bias": ("use_bias", "enable_bias"),
    "layer_types": ("layers_block_type",),
    "dtype": ("torch_dtype",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size",),
    "mamba_n_groups": ("n_groups",),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
}

Name = Annotated[str, msgspec.Meta(pattern=r"^[\w.-]{1,64}\Z")]


class _Identity(msgspec.Struct):
    model_type: Name | None = None
    architectures: list[Name] | None = None
    is_encoder_decoder: bool | None = None
    text_config: dict[str, Any] | None = None
    llm_config: dict[str, Any] | None = None


class Config(msgspec.Struct, frozen=True, kw_only=True):
    model_type: Name
    hidden_size: Dimension
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    num_attention_heads: Dimension
    vocab_size: Dimension
    intermediate_size: Amount | None = None
    intermediate_size_mlp: Amount | None = None
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None
    word_embed_proj_dim: Dimension | None = None
    tie_word_embeddings: bool | None = None
    dtype: Name | None = None
    quantization_config: dict[str, Any] | None = None
    attention_bias: bool | None = None
    attention_out_bias: bool | None = None
    mlp_bias: bool | None = None
    use_qk_norm: bool | None = None

    num_key_value_heads: Dimension | None = None
    head_dim: Amount | None = None
    global_head_dim: Dimension | None = None
    num_global_key_value_heads: Dimension | None = None
    attention_k_eq_v: bool | None = None
    kv_lora_rank: Dimension | None = None
    q_lora_rank: Amount | None = None
    qk_nope_head_dim: Dimension = 128
    qk_rope_head_dim: Dimension = 64
    v_head_dim: Dimension = 128

    layer_types: list[Name] | None = None
    hybrid_override_pattern: str | None = None
    sliding_window: Amount | None = None
    use_sliding_window: bool | None = None
    sliding_window_pattern: Dimension | str | None = None
    max_window_layers: Amount = 28
    attention_chunk_size: Amount | None = None
    full_attention_interval: Dimension | None = None

    num_experts: Amount | None = None
    num_experts_per_tok: Amount | None = None
    moe_intermediate_size: Amount | None = None
    n_shared_experts: Amount | None = None
    shared_expert_intermediate_size: Amount | None = None
    first_k_dense_replace: Amount = 0
    decoder_sparse_step: Dimension = 1
    moe_layer_freq: Dimension = 1
    mlp_only_layers: frozenset[int] | None = None
    moe_layers: frozenset[int] | None = None

    linear_num_key_heads: Dimension = 16
    linear_num_value_heads: Dimension = 32
    linear_key_head_dim: Dimension = 128
    linear_value_head_dim: Dimension = 128
    linear_conv_kernel_dim: Dimension = 4
    mamba_n_heads: Dimension | None = None
    mamba_d_head: Dimension | None = None
    mamba_d_state: Dimension | None = None
    mamba_n_groups: Dimension = 1
    mamba_d_conv: Dimension = 4
    mamba_ssm_dtype: Name | None = None

    @property
    def family(self) -> Family | None:
        return FAMILIES.get(self.model_type)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def read_config(store: Store, name: str) -> Config:
    outer = read_json(store, name, _MAX_BYTES)
    identity = checked(outer, _Identity, name)
    _require_decoder(identity, name)
    shared = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
    text = identity.text_config or identity.llm_config or outer
    fields = text | {key: outer[key] for key in shared if key in outer and text.get(key) is None}
    if outer.get("tie_word_embeddings") not in (None, fields.get("tie_word_embeddings")):
        # Engines differ in which of the two they believe, so the headers decide.
        fields["tie_word_embeddings"] = None
    for key, spellings in _SPELLINGS.items():
        for spelling in spellings:
            if fields.get(key) is None and fields.get(spelling) is not None:
                fields[key] = fields[spelling]
    if isinstance(kinds := fields.get("layer_types"), list):
        fields.setdefault("num_hidden_layers", len(kinds))
    if not fields.get("quantization_config") and _QUANTISATION_FILE in store.names():
        stated = read_json(store, _QUANTISATION_FILE, _MAX_BYTES)
        fields["quantization_config"] = {"quant_method": "modelopt"} | stated
    return _convert(fields, name)


def _require_decoder(identity: _Identity, name: str) -> None:
    kind, classes = identity.model_type, identity.architectures
    if kind is None:
        raise InputError(f"{name} has no model_type, so it is not the config of a model")
    if identity.is_encoder_decoder:
        raise InputError(f"{kind} is an encoder-decoder architecture, which is not understood")
    if classes and not any(each.endswith(_GENERATORS) for each in classes):
        raise InputError(
            f"the architecture {classes[0]} is not understood: it is not known as a decoder "
            "that generates text"
        )


def _convert(fields: dict[str, Any], name: str) -> Config:
    kind = checked(fields["model_type"], str, name)
    if family := FAMILIES.get(kind):
        return checked({**family.defaults, **fields}, Config, name)
    try:
        return checked(fields, Config, name)
    except InputError as error:
        raise InputError(f"the architecture {kind[:64]} is not understood ({error})") from error
