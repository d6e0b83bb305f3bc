import bz2
import gzip
import json
import lzma
import tracemalloc
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError, tune_table
from stallscope.engines.logs.reading import read_log
from stallscope.load.datasets.files import json_rows
from stallscope.load.datasets.reader import read_dataset
from stallscope.load.toml import read_toml
from stallscope.load.words import load_words
from stallscope.models.reading import read_model
from stallscope.run import inputs
from stallscope.run.inputs import open_input, read_input
from stallscope.run.saved import SavedManifest
from stallscope.run.stored import read_manifest
from stallscope.run.trace_reader import read_trace_run
from stallscope.traces.importing import import_traces
from stallscope.tuning.tables import read_table
from support import read_pasted

TESTS = Path(__file__).parents[1]
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be"]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}
PROMPTS = [{"prompt": "Grüße 🙂", "max_tokens": 3}, {"prompt": "你好", "max_tokens": 4}]
KERNEL = {"ph": "X", "cat": "kernel", "name": "größe", "pid": 0, "tid": 7, "ts": 1, "dur": 2}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 100, "num_hidden_layers": 2}
SHAPE = {"experts": 8, "per_token": 2, "hidden": 64, "inner": 64, "weights": "16-bit"}
TABLE = {
    "target": {"kernel": "fused_moe", "device": "H200", "versions": {}, "shape": SHAPE},
    "table": [{"min_tokens": 1, "max_tokens": 4, "config": {"num_warps": 4}}],
}


def as_json(value):
    return json.dumps(value, indent=1, ensure_ascii=False)


def unzipped(name):
    return gzip.decompress((TESTS / name).read_bytes()).decode()


def dataset(file):
    return read_dataset(file, None, None).entries


def trace(file):
    import_traces([file], out := file.parent / "run")
    run = read_trace_run(out)
    return [row for table in run.tables for row in run.rows(table)]


def tokenizer(file):
    return load_words(file).count("äa")


def page(file):
    return msgspec.structs.replace(read_pasted(file).pages[0], file="", saved_s=None)


READERS = {
    "prompts.txt": (dataset, "Grüße 🙂\n你好\n"),
    "prompts.csv": (dataset, "prompt\nGrüße 🙂\n你好\n"),
    "prompts.json": (dataset, as_json(PROMPTS)),
    "prompts.jsonl": (dataset, "".join(json.dumps(row) + "\n" for row in PROMPTS)),
    "requests.csv": (dataset, (TESTS / "load/traces/vidur.csv").read_text()),
    "plan.toml": (read_toml, '["größe"]\nweight = 2\n'),
    "tokenizer.json": (
        tokenizer,
        as_json({"model": {"type": "BPE", "vocab": {"a": 0, "ä": 1}, "merges": []}}),
    ),
    "server.log": (read_log, unzipped("startup/logs/vllm-gpu-graph.txt.gz")),
    "metrics.txt": (page, unzipped("explain/pages/llama-healthy.after.prom.gz")),
    "sweep.csv": (lambda file: tune_table(file).sizes, "tokens,block_m,µs\n1,16,2\n1,32,3\n"),
    "table.json": (lambda file: read_table(file, read_input), as_json(TABLE)),
    "config.json": (
        lambda file: read_model(str(file), hub=False),
        as_json({"model_type": "llama", "num_attention_heads": 2} | SIZES),
    ),
    "trace.json": (trace, as_json({"traceEvents": [KERNEL]})),
    "events.json": (trace, as_json([KERNEL])),
    "ncu.csv": (trace, (TESTS / "traces/ncu-details.csv").read_text()),
    "manifest.json": (
        lambda file: read_manifest(file.parent, SavedManifest),
        as_json({"format_version": 1}),
    ),
}


def as_windows_saves(text, encoding):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)


def write(folder, name, content):
    Path(folder).mkdir()
    Path(folder, name).write_bytes(content)
    return Path(folder, name)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", READERS)
def test_each_reader_gives_the_same_result_in_any_encoding(name, encoding, suffix):
    read, text = READERS[name]
    content = COMPRESSORS[suffix](as_windows_saves(text, encoding))
    saved = write("saved", name if name == "manifest.json" else name + suffix, content)
    assert (expected := read(write("clean", name, text.encode())))
    assert read(saved) == expected


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_plugin_reads_a_table_in_any_encoding(encoding):
    file = write("saved", "table.json", as_windows_saves(as_json(TABLE), encoding))
    assert read_table(file) == read_table(file, read_input)


@given(st.text(), st.sampled_from(ENCODINGS), st.sampled_from([*COMPRESSORS]), st.integers(1, 9))
def test_a_character_may_span_two_blocks(text, encoding, suffix, block_bytes):
    Path("file").write_bytes(COMPRESSORS[suffix](f"\ufeff{text}".encode(encoding)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inputs, "_BLOCK_BYTES", block_bytes)
        assert read_input(Path("file"), 2**20).decode() == text


@pytest.mark.parametrize(
    "content", [gzip.compress(b"ab\n", mtime=0)[:-8], "ab\nc".encode("utf-16")[:-1]]
)
def test_a_truncated_file_is_refused_unless_its_reader_is_tolerant(content):
    Path("a.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.txt is damaged"):
        dataset(Path("a.txt"))
    with open_input(Path("a.txt"), 2**20, tolerant=True) as file:
        assert file.text().readline() == "ab\n"


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2"])
def test_the_limit_applies_to_the_decompressed_size(suffix):
    Path("file").write_bytes(COMPRESSORS[suffix](b" " * (2**20 + 1)))
    with pytest.raises(InputError, match="decompresses to over the limit of 1 MiB"):
        read_toml(Path("file"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_json_dataset_is_not_copied_into_memory(tmp_path, encoding):
    file = tmp_path / "rows.json"
    file.write_text(json.dumps([{"prompt": "word " * 2000}] * 1000), encoding)
    tracemalloc.start()
    rows = sum(1 for _ in json_rows(file))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 1000 and peak_bytes < file.stat().st_size / 4
