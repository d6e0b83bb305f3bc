import json
import os
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models.checkpoints import (
    IN_EMBEDDING,
    IN_MATRICES,
    MATRICES,
    TINY,
    TINY_PARAMETERS,
    plain,
    read,
    tiny_tensors,
    write_model,
    write_safetensors,
)

from stallscope import InputError


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


# The config's entry, the bits of a weight, and the tensors of a matrix of r rows and c columns.
FORMATS = {
    "plain": (None, 0, plain),
    "gptq": (
        {"quant_method": "gptq", "bits": 3, "group_size": 64},
        3,
        lambda r, c: {
            "qweight": ("I32", c * 3 // 32, r),
            "qzeros": ("I32", c // 64, r * 3 // 32),
            "scales": ("F16", c // 64, r),
            "g_idx": ("I32", c),
        },
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        4,
        lambda r, c: {
            "qweight": ("I32", c, r // 8),
            "qzeros": ("I32", c // 128, r // 8),
            "scales": ("F16", c // 128, r),
        },
    ),
    "compressed-int4": (
        compressed(group_size=128),
        4,
        lambda r, c: {
            "weight_packed": ("I32", r, c // 8),
            "weight_scale": ("BF16", r, c // 128),
            "weight_shape": ("I64", 2),
        },
    ),
    "compressed-nvfp4": (
        compressed(group_size=16, type="float"),
        4,
        lambda r, c: {
            "weight_packed": ("U8", r, c // 2),
            "weight_scale": ("F8_E4M3", r, c // 16),
            "weight_global_scale": ("F32", 1),
        },
    ),
    "fp8-blocks": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        8,
        lambda r, c: {"weight": ("F8_E4M3", r, c), "weight_scale_inv": ("F32", r // 128, c // 128)},
    ),
    "modelopt-nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        4,
        lambda r, c: {
            "weight": ("U8", r, c // 2),
            "weight_scale": ("F8_E4M3", r, c // 16),
            "weight_scale_2": ("F32",),
            "input_scale": ("F32",),
        },
    ),
    "bitsandbytes-4": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        4,
        lambda r, c: {
            "weight": ("BF16", r * c // 4, 1),
            "weight.absmax": ("F32", r * c // 64),
            "weight.quant_map": ("F32", 16),
            "weight.quant_state.bitsandbytes__nf4": ("U8", 80),
        },
    ),
    "bitsandbytes-8": (
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
        8,
        lambda r, c: {"weight": ("I8", r, c), "SCB": ("F32", r), "weight_format": ("U8",)},
    ),
}
ATTENTION = {name: shape for name, shape in MATRICES.items() if "attn" in name}


@pytest.mark.parametrize(("stated", "bits", "linear"), FORMATS.values(), ids=FORMATS)
def test_headers_and_config_agree_on_packed_weights(stated, bits, linear):
    folder = write_model(TINY | {"quantization_config": stated}, tiny_tensors(linear))
    stored, implied = read(folder), read(folder / "config.json")
    assert (stored.source, stored.caveats, implied.source) == ("safetensors", (), "config")
    for model in (stored, implied):
        assert model.parameters == TINY_PARAMETERS
        assert model.dense.packed_bytes == IN_MATRICES * bits // 8
    assert stored.dense.scale_bytes == pytest.approx(implied.dense.scale_bytes, rel=0.002)


def test_mlx_layers_may_have_bits_of_their_own():
    def linear(r, c):
        scales = ("BF16", r, c // 64)
        return {
            "weight": ("U32", r, c // (4 if r == 128 else 8)),
            "scales": scales,
            "biases": scales,
        }

    config = TINY | {"quantization_config": {"bits": 4, "group_size": 64}}
    assert read(write_model(config, tiny_tensors(linear))).parameters == TINY_PARAMETERS


def test_routed_experts_are_apart_from_shared_ones_and_the_router():
    mlp = {name[4:]: shape for name, shape in MATRICES.items() if "mlp" in name}
    owners = ["shared_experts", *(f"experts.{number}" for number in range(4))]
    matrices = {f"mlp.{owner}.{name}": shape for owner in owners for name, shape in mlp.items()}
    tensors = tiny_tensors(matrices=ATTENTION | matrices | {"mlp.gate": (4, 256)})
    routing = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
    folder = write_model(TINY | routing | {"model_type": "glm4_moe"}, tensors)
    stored, implied = read(folder), read(folder / "config.json")
    assert (stored.dense, stored.experts) == (implied.dense, implied.experts)
    assert stored.experts.weights.parameters == 2 * 4 * 3 * 512 * 256


def test_mxfp4_blocks_hold_two_weights_a_byte():
    tensors = tiny_tensors(matrices=ATTENTION | {"mlp.router": (4, 256)})
    for layer in range(2):
        for name, rows, blocks in (("gate_up_proj", 1024, 8), ("down_proj", 256, 16)):
            module = f"model.layers.{layer}.mlp.experts.{name}"
            tensors[f"{module}_blocks"] = ("U8", 4, rows, blocks, 16)
            tensors[f"{module}_scales"] = ("U8", 4, rows, blocks)
    config = TINY | {"model_type": "gpt_oss", "num_local_experts": 4, "experts_per_token": 2}
    config["quantization_config"] = {"quant_method": "mxfp4"}
    weights, count = read(write_model(config, tensors)).experts.weights, 2 * 4 * 3 * 512 * 256
    assert (weights.parameters, weights.value_bytes) == (count, count // 2)
    assert weights.scale_bytes == count // 32


@pytest.mark.parametrize("stored_twice", [True, False])
def test_tied_weights_count_once_and_are_read(stored_twice):
    tensors = {k: v for k, v in tiny_tensors().items() if stored_twice or k != "lm_head.weight"}
    model = read(write_model(TINY | {"tie_word_embeddings": True}, tensors))
    assert model.parameters == TINY_PARAMETERS - IN_EMBEDDING
    assert model.output.value_bytes == 2 * IN_EMBEDDING


def test_towers_draft_layers_buffers_and_copies_are_not_read():
    aside = ["vision_tower.embeddings.weight", "mtp.fc.weight", "resampler.weight"]
    aside += ["language_model.model.layers.2.embed_tokens.weight"]
    tensors = {f"language_model.{name}": kind for name, kind in tiny_tensors().items()}
    tensors |= dict.fromkeys(aside, ("BF16", 10, 10))
    tensors["language_model.model.layers.0.self_attn.rotary_emb.inv_freq"] = ("F32", 32)
    folder = write_model({"model_type": "llava", "text_config": TINY}, tensors)
    write_safetensors(folder / "consolidated.safetensors", {"tok_embeddings.weight": ("F32", 9)})
    model = read(folder)
    assert (model.parameters, model.skipped_parameters) == (TINY_PARAMETERS, 400)
    assert model.dense == read(folder / "config.json").dense


@pytest.mark.parametrize("indexed", [True, False])
def test_shards_are_read_together_and_none_may_be_missing(indexed):
    folder, tensors = write_model(TINY), list(tiny_tensors().items())
    shards = [folder / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for start, shard in enumerate(shards):
        write_safetensors(shard, dict(tensors[start::2]))
    if indexed:
        index = {"weight_map": {name: shards[n % 2].name for n, (name, _) in enumerate(tensors)}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert read(folder).parameters == read(shards[1]).parameters == TINY_PARAMETERS
    shards[0].unlink()
    with pytest.raises(InputError, match=r"1 of 2 .* missing, such as model-00001"):
        read(folder)


def test_an_unknown_architecture_is_assumed_aloud_or_refused():
    config = TINY | {"model_type": "novel"}
    model = read(write_model(config, tiny_tensors()))
    assert not model.recognised and "novel is not known" in model.caveats[0]
    odd = tiny_tensors(matrices=MATRICES | {"cross_attn.k_proj": (8, 256)})
    with pytest.raises(InputError, match=r"not understood: it has the tensor .*cross_attn"):
        read(write_model(config, odd))


def test_headers_that_contradict_the_config_are_doubted():
    model = read(write_model(TINY | {"num_hidden_layers": 3}, tiny_tensors()))
    assert not model.recognised and "the config implies" in model.caveats[0]


def test_a_file_cut_after_its_header_is_read_with_a_caveat():
    folder = write_model(TINY, tiny_tensors())
    os.truncate(folder / "model.safetensors", 10_000)
    assert "shorter than its header says" in read(folder).caveats[0]


def framed(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xff" * 100, "limit of 100 MiB"),
        (framed(b"{}" * 9)[:12], "cut off"),
        (framed(b"[]"), "damaged header"),
        (framed(b"{}"), "no token embedding"),
        (framed(b'{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}'), "does not fit"),
        (framed(b'{"a":{"dtype":"Q9","shape":[],"data_offsets":[0,4]}}'), "Q9 is not understood"),
    ],
)
def test_a_bad_file_is_refused(content, message):
    folder = write_model(TINY)
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(folder)


def test_a_pipe_is_not_waited_for():
    os.mkfifo(write_model(TINY) / "model.safetensors")
    with pytest.raises(InputError, match="not a regular file"):
        read("model")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 2000), st.binary(min_size=1, max_size=4))
def test_damage_gives_a_shape_or_an_input_error(offset, damage):
    folder = write_model(TINY, tiny_tensors())
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(offset)
        file.write(damage)
    with suppress(InputError):
        assert read(folder).parameters > 0
