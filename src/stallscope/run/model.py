"""The sizes that decide the cost of a model's step. No path or model name is stored."""

from collections import Counter
from typing import Annotated, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(ge=0, le=2**56)]
Width = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
ElementBytes = Annotated[float, msgspec.Meta(gt=0, le=8)]
Source = Literal["safetensors", "gguf", "config"]

# The bytes of one element, with its share of any scale.
FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
KV_BYTES: dict[str, float] = {**FLOAT_BYTES, "fp8": 1, "q8_0": 34 / 32, "q4_0": 18 / 32}


class Weights(msgspec.Struct, frozen=True):
    """Plain weights are floats, which an engine may cast. Packed weights are quantised."""

    plain_parameters: Size = 0
    plain_bytes: Size = 0
    packed_parameters: Size = 0
    packed_bytes: Size = 0
    scale_bytes: Size = 0

    @property
    def parameters(self) -> int:
        return self.plain_parameters + self.packed_parameters

    @property
    def value_bytes(self) -> int:
        return self.plain_bytes + self.packed_bytes

    @property
    def bits_per_parameter(self) -> float:
        return 8 * self.value_bytes / max(self.parameters, 1)

    def __add__(self, other: "Weights") -> "Weights":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Weights(*map(sum, pairs))


class Experts(msgspec.Struct, frozen=True):
    """`weights` are those of all routed experts. Each layer has `count` of them.

    The widths are those of one expert, or 0 if they are not known.
    """

    weights: Weights
    count: Width
    per_token: Width
    hidden_width: Size = 0
    inner_width: Size = 0


class Indexer(msgspec.Struct, frozen=True):
    """It scores the whole context for sparse attention, from a cache of keys of its own."""

    heads: Width
    width: Width
    key_bytes: Width
    tokens_per_key: Width = 1


class Attention(msgspec.Struct, frozen=True, kw_only=True):
    """A group of layers with the same attention. Widths count the elements of one head."""

    layers: Width
    heads: Width
    kv_heads: Width
    key_width: Width
    value_width: Width
    window_tokens: Width | None = None
    # The window starts anew at each multiple of its length, and does not slide.
    chunked: bool = False
    # Latent attention caches one vector of both widths for all heads.
    latent_width: Size = 0
    rotary_width: Size = 0
    # Of the `layers`, so many read an earlier layer's cache and keep none.
    shared_layers: Size = 0
    # Sparse attention reads so many entries. Without an indexer, an earlier layer selects them.
    selected_entries: Width | None = None
    indexer: Indexer | None = None
    # Compressed attention caches one entry for so many tokens.
    tokens_per_entry: Width = 1


class ModelShape(msgspec.Struct, frozen=True, kw_only=True):
    """The text decoder. `dense` is the weights that every token uses, except the `output` layer."""

    architecture: str
    source: Source
    parameters: Size
    layers: Width
    dense: Weights
    output: Weights
    # Tables of which a step reads only some rows, such as an untied embedding.
    lookups: Weights = Weights()
    experts: Experts | None = None
    attention: tuple[Attention, ...] = ()
    kv_element_bytes: ElementBytes = 2
    # The recurrent state of one sequence, in linear-attention and Mamba layers.
    state_bytes: Size = 0
    # The narrowest type that the checkpoint lets an engine multiply in.
    compute_bits: Literal[4, 8, 16] = 16
    # The 8-bit type is FP8 without MX scales, which some devices run at half the rate.
    computes_in_fp8: bool = False
    # Parameters of vision and audio towers and draft layers. They are not in `parameters`.
    skipped_parameters: Size = 0
    # False if the architecture is unknown, and its tensors only look like those of a known one.
    recognised: bool = True
    caveats: tuple[str, ...] = ()

    @property
    def window_groups(self) -> dict[int | None, float]:
        """The layers that cache each length of window, as multiples of the rarest kind's.

        In vLLM, a block of the KV cache is of one such group.
        """
        layers = Counter[int | None]()
        for kind in self.attention:
            layers[kind.window_tokens] += kind.layers - kind.shared_layers
        caching = +layers
        return {window: count / min(caching.values()) for window, count in caching.items()}
