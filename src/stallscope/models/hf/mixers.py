"""Each layer's token mixer (attention or a recurrence), and its state per sequence."""

from collections import Counter
from enum import Enum, auto

from stallscope.errors import InputError
from stallscope.models.hf.config import Config
from stallscope.run.model import Attention


class Mixer(Enum):
    FULL = auto()
    SLIDING = auto()
    CHUNKED = auto()
    RECURRENT = auto()
    NONE = auto()


_NAMED = {
    **dict.fromkeys(("full_attention", "attention", "*"), Mixer.FULL),
    "sliding_attention": Mixer.SLIDING,
    "chunked_attention": Mixer.CHUNKED,
    **dict.fromkeys(("linear_attention", "mamba", "M"), Mixer.RECURRENT),
    **dict.fromkeys(("mlp", "moe", "-", "E"), Mixer.NONE),
}
_LLAMA4_PERIOD = 4


def layer_mixers(config: Config) -> list[Mixer]:
    count = config.num_hidden_layers
    named = config.layer_types or config.hybrid_override_pattern
    if not named:
        return [_implied(config, index) for index in range(count)]
    if len(named) < count:
        raise InputError(f"the config has {count} layers, but types for {len(named)}")
    if unknown := set(named) - _NAMED.keys():
        raise InputError(f"layers of the type {min(unknown)} are not understood")
    return [_NAMED[name] for name in named[:count]]


def attention_of(config: Config) -> tuple[Attention, ...]:
    if config.num_attention_heads % config.kv_heads or not config.head_width:
        raise InputError("the config's heads, KV heads and hidden size do not fit together")
    return tuple(
        _attention(config, mixer, layers)
        for mixer, layers in Counter(layer_mixers(config)).items()
        if mixer not in (Mixer.RECURRENT, Mixer.NONE)
    )


def state_bytes_of(config: Config, element_bytes: int) -> int:
    if not (layers := layer_mixers(config).count(Mixer.RECURRENT)):
        return 0
    window, matrices = _state_elements(config)
    matrix_bytes = 4 if config.mamba_ssm_dtype == "float32" else element_bytes
    return layers * (window * element_bytes + matrices * matrix_bytes)


def delta_widths(config: Config) -> tuple[int, int]:
    """The key and value widths of a gated delta network, over all heads."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return keys, config.linear_num_value_heads * config.linear_value_head_dim


def _implied(config: Config, index: int) -> Mixer:
    if period := config.full_attention_interval:
        return Mixer.RECURRENT if (index + 1) % period else Mixer.FULL
    if config.attention_chunk_size:
        return Mixer.CHUNKED if (index + 1) % _LLAMA4_PERIOD else Mixer.FULL
    if not _window(config):
        return Mixer.FULL
    if isinstance(pattern := config.sliding_window_pattern, str):
        raise InputError("a sliding_window_pattern of letters is not understood")
    late = config.family and config.family.late_windows
    early = late and index < config.max_window_layers
    return Mixer.FULL if early or (pattern and (index + 1) % pattern == 0) else Mixer.SLIDING


def _window(config: Config) -> int | None:
    # Qwen's configs give a length also where it is switched off.
    return None if config.use_sliding_window is False else config.sliding_window or None


def _attention(config: Config, mixer: Mixer, layers: int) -> Attention:
    windows = {Mixer.SLIDING: _window(config), Mixer.CHUNKED: config.attention_chunk_size or None}
    kv_heads, key_width = config.kv_heads, config.head_width
    if mixer is Mixer.FULL:
        key_width = config.global_head_dim or key_width
        kv_heads = (config.attention_k_eq_v and config.num_global_key_value_heads) or kv_heads
    latent = config.kv_lora_rank or 0
    return Attention(
        layers=layers,
        heads=config.num_attention_heads,
        kv_heads=1 if latent else kv_heads,
        key_width=config.qk_nope_head_dim + config.qk_rope_head_dim if latent else key_width,
        value_width=config.v_head_dim if latent else key_width,
        window_tokens=windows.get(mixer),
        chunked=mixer is Mixer.CHUNKED,
        latent_width=latent,
        rotary_width=config.qk_rope_head_dim if latent else 0,
    )


def _state_elements(config: Config) -> tuple[int, int]:
    """The elements of the convolution's state, and of the recurrence's."""
    if config.family and config.family.gated_attention:
        keys, values = delta_widths(config)
        window = (config.linear_conv_kernel_dim - 1) * (2 * keys + values)
        return window, values * config.linear_key_head_dim
    heads, width, state = config.mamba_n_heads, config.mamba_d_head, config.mamba_d_state
    if not (config.family and heads and width and state):
        raise InputError(f"the recurrent layers of {config.model_type} are not understood")
    window = (config.mamba_d_conv - 1) * (heads * width + 2 * config.mamba_n_groups * state)
    return window, heads * width * state
