import json
from pathlib import Path

import pytest

from stallscope import InputError
from stallscope.run.tuning import Shape
from stallscope.workflows.tuning.subject import subject_of

CONFIG = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 32, "vocab_size": 1000, "intermediate_size": 6144}
CONFIG |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def subject(tokens=None, ranks=None, **fields):
    Path("config.json").write_text(json.dumps(CONFIG | fields))
    return subject_of("config.json", tokens, ranks)


def test_each_gpu_gets_its_share_of_an_expert():
    found = subject(tokens=[8, 1, 8], ranks=2, quantization_config=FP8)
    assert (found.family.name, found.tokens) == ("fused_moe", (1, 8))
    assert found.shape == Shape(128, 8, 2048, 384, "fp8-blocks")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model_type": "qwen3", "num_experts": None}, "has no experts"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "4-bit weights"),
        ({"quantization_config": {"quant_method": "fp8"}}, "8-bit weights"),
        ({"ranks": 5}, "do not split among 5"),
        ({"ranks": 0}, "--tensor-parallel"),
        ({"tokens": [0]}, "--tokens"),
    ],
)
def test_what_cannot_be_tuned_is_told_why(given, cause):
    with pytest.raises(InputError, match=cause):
        subject(**given)


def test_each_gpu_gets_its_heads_of_the_dense_projections_and_the_whole_router():
    found = subject(ranks=8, head_dim=128, num_key_value_heads=4)
    assert list(map(str, found.dense)) == ["768x2048", "2048x512", "128x2048"]
