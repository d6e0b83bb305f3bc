"""The shape of a model from the headers of its GGUF files."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from stallscope.errors import InputError
from stallscope.models import store as stores
from stallscope.models.gguf.header import read_header
from stallscope.models.gguf.mixers import Settings, attention_of, state_bytes_of
from stallscope.models.parts import Parts, Role
from stallscope.models.store import Store
from stallscope.run.model import ModelShape, Weights

SUFFIX = ".gguf"

_KNOWN = re.compile(
    r"llama4?|mistral3|qwen2(moe|vl)?|qwen3(vl|5)?(moe)?|qwen3next|gemma[234]?|gpt-oss|deepseek2"
    r"|gpt2|gptneox|phi[23]|starcoder2|olmo[2e]|granite(moe|hybrid)?|glm4(moe)?|cohere2|smollm3"
    r"|minimax-m2|seed_oss|mamba2?|nemotron_h(_moe)?"
)
_NO_DECODER = re.compile(r".*(bert|embed).*|t5.*|clip|dream|llada.*|rnd1|wavtokenizer.*")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
# The tensors of a Llama layer, with or without experts.
_USUAL = re.compile(
    r".*norm.*|rope_.*|(token_embd|output)\.\w+|blk\.\d+\.(attn_([qkv]|qkv|output)"
    r"|ffn_(gate|up|down)(_inp)?(_exps|_shexp)?|exp_probs_b|nextn\.\w+)\.\w+"
)
_ROLES = {
    "token_embd": Role.EMBEDDING,
    "output": Role.OUTPUT,
    "position_embd": Role.LOOKUP,
    "per_layer_token_embd": Role.LOOKUP,
}


def gguf_models(store: Store) -> list[str]:
    """The first file of each model. `mmproj` files hold only vision towers."""
    names = (name for name in store.names() if name.endswith(SUFFIX) and "mmproj" not in name)
    return sorted({stores.shards_of(name)[0] for name in names})


def read_shape(store: Store, name: str) -> ModelShape:
    values, tensors, caveats = _read_shards(store, stores.shards_of(name))
    settings = _settings(values, name)
    if not (known := bool(_KNOWN.fullmatch(settings.architecture))):
        caveats.insert(0, _assume_usual(settings.architecture, tensors))
    parts = Parts(_with_roles(tensors, settings.layers), tied=False)
    attention, state_bytes = attention_of(settings, tensors), state_bytes_of(settings, tensors)
    if not (attention or state_bytes):
        raise InputError("the layout is not understood: it has no attention or recurrent layer")
    return ModelShape(
        architecture=settings.architecture,
        source="gguf",
        parameters=parts.parameters,
        layers=settings.layers,
        dense=parts.dense,
        output=parts.output,
        # No `lookups`: llama.cpp leaves them in the mapped file, off the device.
        experts=parts.experts(settings.expert_count, settings.expert_used_count),
        attention=attention,
        state_bytes=state_bytes,
        # llama.cpp multiplies quantised weights with activations rounded to 8 bits.
        compute_bits=8 if any(each.packed_parameters for each in tensors.values()) else 16,
        skipped_parameters=parts.skipped_parameters,
        recognised=known,
        caveats=tuple(dict.fromkeys(caveats)),
    )


def _read_shards(
    store: Store, shards: list[str]
) -> tuple[dict[str, Any], dict[str, Weights], list[str]]:
    stores.require_shards(store, shards)
    values: dict[str, Any] = {}
    tensors: dict[str, Weights] = {}
    caveats: list[str] = []
    for shard in shards:
        with store.open(shard) as file:
            header = read_header(file, shard)
        values = header.values | values
        tensors |= header.tensors
        caveats += stores.cut_short(store, shard, header.least_file_bytes)
    if (values.get("split.count") or 1) != len(shards):
        raise InputError(
            "the header's count of shards is not that in the file's name; a split model's files "
            "must end like -00001-of-00003.gguf"
        )
    return values, tensors, caveats


def _settings(values: dict[str, Any], name: str) -> Settings:
    architecture = values.get("general.architecture")
    if not isinstance(architecture, str) or values.get("general.type", "model") != "model":
        raise InputError(f"{name} holds no whole model, but an adapter, a projector or the like")
    prefix = f"{architecture}."
    pools = values.get(f"{prefix}pooling_type")
    bidirectional = values.get(f"{prefix}attention.causal") is False
    if pools or bidirectional or _NO_DECODER.fullmatch(architecture[:64]):
        raise InputError(
            f"this {architecture[:64]} is not understood: it is no decoder that generates text"
        )
    own = {
        key.removeprefix(prefix).replace(".", "_"): value
        for key, value in values.items()
        if key.startswith(prefix)
    }
    return stores.checked(own | {"architecture": architecture}, Settings, name)


def _assume_usual(architecture: str, tensors: Collection[str]) -> str:
    if odd := next((name for name in tensors if not _USUAL.fullmatch(name[:200])), None):
        raise InputError(
            f"the architecture {architecture} is not understood: it has the tensor {odd[:200]}"
        )
    return (
        f"The architecture {architecture} is not known. Its tensors look like Llama's, so it is "
        "assumed to have Llama's attention and Mixtral's expert routing."
    )


def _with_roles(tensors: dict[str, Weights], layers: int) -> Iterator[tuple[Role, Weights]]:
    for name, weights in tensors.items():
        if name.startswith("rope_"):
            continue
        if name.endswith((".scale", ".input_scale")):
            weights = Weights(scale_bytes=weights.value_bytes)
        if not (layer := _LAYER.match(name)):
            yield _ROLES.get(name.partition(".")[0], Role.DENSE), weights
        elif int(layer[1]) >= layers:
            yield Role.SKIPPED, weights
        else:
            yield Role.EXPERT if "_exps." in name else Role.DENSE, weights
