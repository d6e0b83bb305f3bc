"""Slowdowns of every step on real llama.cpp, each several times the machine's own drift."""

import json

import pytest

from stallscope import Load, diagnose
from stallscope.lab import proxies
from stallscope.lab.downloads import fetch_model_files
from stallscope.lab.servers import llama_server
from stallscope.run.experiment import Change
from support import OF_A_SHARED_MACHINE, causes

pytestmark = pytest.mark.llama

LOAD = Load(requests=1, input_tokens=128, output_tokens=8)


def first_own(diagnosis):
    """A shared machine may really have a neighbour."""
    return next(one for one in diagnosis.findings if one.cause not in OF_A_SHARED_MACHINE)


def test_a_variable_that_makes_prefills_slow(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_UBATCH", "1")
    with llama_server("--cache-reuse", "16") as server:
        diagnosis = diagnose(server.url, LOAD, html=False)
    finding = first_own(diagnosis)
    assert (finding.cause, finding.culprit) == ("small-prefill-chunks", "LLAMA_ARG_UBATCH=1")
    assert (Change(unset=("LLAMA_ARG_UBATCH",)),) in [one.changes for one in diagnosis.remedies]
    (prefill,) = (one for one in diagnosis.step_costs if one.phase == "prefill")
    assert prefill.floor_ms < prefill.expected_ms < prefill.ms / 2


def test_a_long_chat_template(tmp_path):
    template = json.loads((fetch_model_files() / "tokenizer_config.json").read_text())
    longer = template["chat_template"].replace("You are", "Answer with care. " * 70 + "You are")
    (file := tmp_path / "long.jinja").write_text(longer)
    with llama_server("--chat-template-file", str(file)) as server:
        diagnosis = diagnose(server.url, Load(requests=1, input_tokens=8, warmup=0), html=False)
    assert "long-template" in causes(diagnosis)
    assert (Change(drop=("--chat-template-file",)),) in [one.changes for one in diagnosis.remedies]


def test_a_proxy_that_delays_each_chunk_is_not_the_engine():
    with llama_server() as server, proxies.gateway(server, chunk_ms=250) as url:
        diagnosis = diagnose(url, Load(requests=1, input_tokens=8, output_tokens=12), html=False)
    assert causes(diagnosis)[0] == "slow-delivery" and diagnosis.unexplained_share < 0.1
