import json
import os
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stallscope import InputError
from stallscope.run.tuning import Range, Shape, Table, Target, range_at
from stallscope.tuning import messages, plugin
from stallscope.tuning.tables import read_table, variables_for, write_table

SHAPE = Shape(128, 8, 2048, 768, "16-bit")
TARGET = Target("fused_moe", "NVIDIA H200 NVL", {"vllm": "0.26.0", "triton": "3.6.0"}, SHAPE)
TABLE = Table(target=TARGET, table=(Range(2, 4, {"BLOCK_SIZE_M": 32}), Range(5, 8, None)))
OGS = replace(TARGET, kernel="matmul_ogs", shape=Shape(32, 4, 2880, 2880, "mxfp4"))
DECODE = {"decode.warps": 15, "decode.stages": 4}
EDGES = st.lists(st.integers(1, 60), min_size=2, max_size=6, unique=True).map(sorted)


@given(EDGES, EDGES)
def test_vllm_s_nearest_size_finds_the_table_inside_it_and_the_default_outside(ours, theirs):
    starts = [1, *(edge + 1 for edge in theirs)]
    defaults = [
        Range(a, b, {"num_warps": a, "num_stages": 1})
        for a, b in zip(starts, [*theirs, None], strict=True)
    ]
    tuned = [
        Range(a, b - 1, {"num_warps": 100 + a}) for a, b in zip(ours[::2], ours[1::2], strict=False)
    ]
    write_table(Table(target=TARGET, table=tuple(tuned), defaults=tuple(defaults)), Path())
    folder = Path(variables_for(TABLE, Path())["VLLM_TUNED_CONFIG_FOLDER"])
    file = json.loads((folder / "E=128,N=768,device_name=NVIDIA_H200.json").read_text())
    for tokens in (*range(1, 70), 10**6):
        nearest = file[min(file, key=lambda size: abs(int(size) - tokens))]
        assert nearest == {"num_stages": 1} | range_at([*tuned, *defaults], tokens).config


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "upgrade stallscope"),
        ({"target": replace(TARGET, kernel="marlin")}, "'marlin' is not known"),
        ({"table": [Range(1, 4, {"block": 1})]}, "has no 'block'"),
        ({"table": [Range(1, 4, {"num_warps": "4"})]}, "whole number"),
        ({"target": OGS, "table": [Range(1, 33, DECODE)]}, "at most 32"),
        ({"target": OGS, "table": [Range(1, None, DECODE)]}, "at most 32"),
        ({"target": OGS, "table": [Range(1, 4, DECODE | {"decode.stages": 1})]}, "no variant"),
        ({"table": [Range(1, 4, DECODE)]}, "has no 'decode.warps'"),
        ({"target": OGS, "table": [Range(1, 17, {"dense.32x2880": 8})]}, "at most 16"),
        ({"target": OGS, "table": [Range(1, 4, {"dense.32x2880": 7})]}, "must be one of"),
        ({"target": OGS, "table": [Range(1, 4, {"dense.30x2880": 8})]}, "no kernel for"),
        ({"table": [Range(1, 4, {"dense.32x2880": 8})]}, "no kernel for"),
        ({"table": [Range(4, 1, None)]}, "is empty"),
        ({"table": [Range(1, None, None), Range(5, 8, None)]}, "overlap"),
        ({"table": [{"min_tokens": 0}]}, "min_tokens"),
    ],
)
def test_a_bad_table_is_told_why(change, cause):
    Path("table.json").write_bytes(msgspec.json.encode(msgspec.to_builtins(TABLE) | change))
    with pytest.raises(InputError, match=cause):
        read_table(Path("table.json"))


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"device": "NVIDIA H100"}, "this is NVIDIA H100"),
        ({"versions": {"vllm": "0.26.0", "triton": "3.7.0"}}, "this is triton 3.7.0"),
        ({"shape": replace(SHAPE, inner=384)}, "2048 x 384"),
    ],
)
def test_elsewhere_a_table_is_refused_once(monkeypatch, capsys, change, found):
    monkeypatch.setattr(plugin, "this_target", lambda *_: replace(TARGET, **change))
    for name, value in variables_for(TABLE, Path()).items():
        monkeypatch.setenv(name, value)
    dispatcher = plugin.TableDispatcher(TABLE, None)
    assert not dispatcher.accepts(SHAPE) and not dispatcher.accepts(SHAPE)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(messages.REFUSED) and found in line
    assert "VLLM_TUNED_CONFIG_FOLDER" not in os.environ


@pytest.mark.parametrize(
    ("height", "opening"), [(32, messages.CONFIRMED), (16, messages.NOT_FOLLOWED)]
)
def test_the_launched_kernel_decides_whether_the_table_took_effect(height, opening):
    source = SimpleNamespace(
        fn=SimpleNamespace(arg_names=["a", "BLOCK_SIZE_M"]), constants={(1,): height}
    )
    kernel = SimpleNamespace(
        name="fused_moe_kernel", src=source, metadata=SimpleNamespace(_asdict=dict)
    )
    tile = plugin.TableDispatcher(TABLE, None).tile("", 3)
    assert plugin._verdict(TABLE.table[0], tile, kernel).startswith(f"{opening} 2 to 4 tokens")
