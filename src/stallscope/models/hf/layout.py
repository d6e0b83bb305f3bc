"""The weights that a config implies, for when there are no headers to read."""

from collections.abc import Iterator
from dataclasses import dataclass

from stallscope.errors import InputError
from stallscope.models.hf.config import Config
from stallscope.models.hf.families import Family
from stallscope.models.hf.mixers import Mixer, delta_widths, layer_mixers
from stallscope.models.parts import Role


@dataclass(frozen=True)
class Matrix:
    """Only a matrix with a `module` name can be quantised."""

    rows: int
    columns: int = 1
    module: str | None = None
    role: Role = Role.DENSE
    copies: int = 1


def has_layout(config: Config) -> bool:
    projected = config.word_embed_proj_dim not in (None, config.hidden_size)
    return bool(config.family and config.family.has_layout and not projected)


def implied_matrices(config: Config, family: Family) -> Iterator[Matrix]:
    hidden, norm_rows = config.hidden_size, 1 + family.norm_bias
    yield Matrix(config.vocab_size, hidden, role=Role.EMBEDDING)
    if family.extra_positions is not None:
        positions = _required(config.max_position_embeddings, "max_position_embeddings")
        yield Matrix(positions + family.extra_positions, hidden, role=Role.LOOKUP)
    for index, mixer in enumerate(layer_mixers(config)):
        layer = f"model.layers.{index}"
        yield Matrix(family.norms * norm_rows, hidden)
        yield from _mixer(config, family, mixer, layer)
        yield from _feed_forward(config, family, index, f"{layer}.mlp")
    yield Matrix(norm_rows, hidden)
    if not config.tie_word_embeddings:
        yield Matrix(config.vocab_size, hidden, "lm_head", Role.OUTPUT)
        yield Matrix(config.vocab_size * family.output_bias, role=Role.OUTPUT)


def _mixer(config: Config, family: Family, mixer: Mixer, layer: str) -> Iterator[Matrix]:
    if mixer is Mixer.RECURRENT:
        return _delta_network(config, f"{layer}.linear_attn")
    if config.kv_lora_rank:
        return _latent_attention(config, config.kv_lora_rank, f"{layer}.self_attn")
    return _attention(config, family, f"{layer}.self_attn")


def _attention(config: Config, family: Family, module: str) -> Iterator[Matrix]:
    hidden, width = config.hidden_size, config.head_width
    queries, keys = config.num_attention_heads * width, config.kv_heads * width
    for name, rows in (("q", queries * (1 + family.gated_attention)), ("k", keys), ("v", keys)):
        yield Matrix(rows, hidden, f"{module}.{name}_proj")
        yield Matrix(rows * bool(config.attention_bias))
    yield Matrix(hidden, queries, f"{module}.o_proj")
    out_bias = config.attention_out_bias
    yield Matrix(hidden * bool(config.attention_bias if out_bias is None else out_bias))
    if family.qk_norm and config.use_qk_norm is not False:
        yield Matrix(2 * width if family.qk_norm == "each-head" else queries + keys)
    yield Matrix(config.num_attention_heads * family.sinks)


def _latent_attention(config: Config, latent: int, module: str) -> Iterator[Matrix]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    if rank := config.q_lora_rank:
        yield Matrix(rank, hidden, f"{module}.q_a_proj")
        yield Matrix(rank)
        yield Matrix(queries, rank, f"{module}.q_b_proj")
    else:
        yield Matrix(queries, hidden, f"{module}.q_proj")
    yield Matrix(latent + config.qk_rope_head_dim, hidden, f"{module}.kv_a_proj_with_mqa")
    yield Matrix(latent)
    expanded = heads * (config.qk_nope_head_dim + config.v_head_dim)
    yield Matrix(expanded, latent, f"{module}.kv_b_proj")
    yield Matrix(hidden, heads * config.v_head_dim, f"{module}.o_proj")


def _delta_network(config: Config, module: str) -> Iterator[Matrix]:
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    keys, values = delta_widths(config)
    yield Matrix(2 * keys + 2 * values, hidden, f"{module}.in_proj_qkvz")
    yield Matrix(2 * heads, hidden)
    yield Matrix(2 * keys + values, config.linear_conv_kernel_dim)
    # The decay, the step's bias and the norm.
    yield Matrix(2 * heads + config.linear_value_head_dim)
    yield Matrix(hidden, values, f"{module}.out_proj")


def _feed_forward(config: Config, family: Family, index: int, module: str) -> Iterator[Matrix]:
    if not (config.num_experts and _is_routed(config, index)):
        usual = 4 * config.hidden_size if config.model_type == "gpt2" else None
        width = config.intermediate_size_mlp or config.intermediate_size or usual
        yield from _mlp(config, family, _required(width, "intermediate_size"), module)
        return
    count, width = config.num_experts, config.moe_intermediate_size or config.intermediate_size
    width = _required(width, "moe_intermediate_size")
    yield Matrix(count, config.hidden_size + bool(config.mlp_bias))
    yield from _mlp(config, family, width, f"{module}.experts.0", Role.EXPERT, count)
    if shared := config.shared_expert_intermediate_size:
        yield from _mlp(config, family, shared, f"{module}.shared_expert")
        yield Matrix(config.hidden_size)
    elif config.n_shared_experts:
        yield from _mlp(config, family, width * config.n_shared_experts, f"{module}.shared_experts")


def _is_routed(config: Config, index: int) -> bool:
    if config.moe_layers is not None:
        return index in config.moe_layers
    return (
        index >= config.first_k_dense_replace
        and index not in (config.mlp_only_layers or ())
        and index % config.moe_layer_freq == 0
        and (index + 1) % config.decoder_sparse_step == 0
    )


def _mlp(
    config: Config, family: Family, width: int, module: str, role: Role = Role.DENSE, count: int = 1
) -> Iterator[Matrix]:
    hidden = config.hidden_size
    shapes = [("up", width, hidden), ("down", hidden, width)]
    for name, rows, columns in shapes + [("gate", width, hidden)] * family.gated_mlp:
        yield Matrix(rows, columns, f"{module}.{name}_proj", role, count)
        yield Matrix(rows * bool(config.mlp_bias), role=role, copies=count)


def _required(value: int | None, field: str) -> int:
    if not value:
        raise InputError(f"the config gives no {field}")
    return value
