import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from stallscope import InputError, roofline
from stallscope.engines.logs import lines
from stallscope.load.toml import read_toml

READERS = {
    "prompts.csv": "bench {url} --dataset {file}",
    "prompts.json": "bench {url} --dataset {file}",
    "prompts.jsonl": "bench {url} --dataset {file}",
    "prompts.parquet": "bench {url} --dataset {file}",
    "mix.toml": "bench {url} --mix {file}",
    "tokenizer.json": "bench {url} --tokenizer {file}",
    "plan.toml": "experiment --dry-run {file}",
    "sweep.csv": "tune table {file}",
    "table.json": "tune validate {file} -- true",
    "config.json": "roofline --device H200 {file}",
    "model.gguf": "roofline --device H200 {file}",
    "metrics.txt": "explain {file}",
    "server.log": "diagnose {url} --log {file}",
    "trace.json": "trace {file}",
    "manifest.json": "report {folder}",
}


def holding(content):
    return lambda path: path.write_bytes(content)


def sparse(path):
    path.touch()
    os.truncate(path, 100 * 2**30)


WRONG = {
    "missing": lambda path: None,
    "empty": holding(b""),
    "folder": Path.mkdir,
    "noise": holding(random.Random(0).randbytes(2**16)),
    "web-page": holding(b"<!DOCTYPE html>\n<html><body>404 Not Found</body></html>\n"),
    "utf-16": holding('{"a": 1}\n'.encode("utf-16")),
    "endless": lambda path: path.symlink_to("/dev/zero"),
    "huge": sparse,
    "nested-lists": holding(b"[" * 400_000),
    "nested-objects": holding(b'{"a":' * 100_000 + b"1" + b"}" * 100_000),
    "nested-values": holding(b"a=" + b"[" * 100_000 + b"]" * 100_000),
    "nested-keys": holding(b"a" + b".a" * 400_000 + b"=1"),
}
# No size tells that these have no end, so they are read up to their limit of 1 GiB.
SLOW = {("metrics.txt", "endless"), ("server.log", "endless")}


@pytest.mark.needs("linux")
def test_each_reader_refuses_each_wrong_file_in_one_line_that_names_it(mock):
    cases = [(name, kind) for name in READERS for kind in WRONG if (name, kind) not in SLOW]
    commands = []
    for name, kind in cases:
        (folder := Path(f"{name}-{kind}")).mkdir()
        WRONG[kind](folder / name)
        commands.append(READERS[name].format(url=mock.url, file=folder / name, folder=folder))
    Path("commands").write_text(json.dumps([command.split() for command in commands]))
    script = Path(__file__).with_name("refusing.py")
    printed = subprocess.check_output([sys.executable, script, "commands"], text=True, timeout=120)
    for (name, kind), line in zip(cases, printed.splitlines(), strict=True):
        status, message = json.loads(line)
        assert (status, message.count("\n")) == (2, 1), (name, kind, message)
        assert f"{name}-{kind}" in message and len(message) < 500
    assert mock.bodies == []
    assert not Path("stallscope-runs").exists()


@pytest.mark.parametrize("part", ["a", '"a b"', "'a'", ' "\\"" '])
def test_a_dotted_key_may_have_64_parts(part):
    Path("a.toml").write_text(".".join([part] * 64) + " = 1")
    assert read_toml(Path("a.toml"))
    Path("a.toml").write_text(".".join([part] * 65) + " = 1")
    with pytest.raises(InputError, match="more than 64 parts"):
        read_toml(Path("a.toml"))


def test_a_log_of_too_many_lines_is_refused(monkeypatch):
    monkeypatch.setattr(lines, "MAX_LOG_LINES", 100)
    Path("log.gz").write_bytes(gzip.compress(b"\n" * 101))
    with pytest.raises(InputError, match="100 lines"):
        list(lines.lines_of(Path("log.gz")))


def test_a_config_as_windows_saves_it_gives_the_same_floor():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 100}
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2} | sizes
    Path("a.json").write_text(json.dumps(config))
    Path("B.JSON").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    plain, saved = (roofline(name, device="H200") for name in ("a.json", "B.JSON"))
    assert plain.parameters == saved.parameters > 0
