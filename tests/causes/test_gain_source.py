"""Each finding says where its gain comes from."""

import ast
from pathlib import Path

import msgspec
import pytest

import stallscope
from stallscope import analyse
from stallscope.comparison.experiment_results import ProofStep, Speedup
from stallscope.timeline import assumptions
from stallscope.workflows.experiment.proof_file import ProofRecord
from support import unpack


@pytest.mark.parametrize(
    ("archive", "run", "source", "said"),
    [
        ("llama-quota", "", "modelled", None),
        ("h100-8b-sync", "", "modelled", None),
        ("h100-0.5b-eager", "", "assumed", "0.68 of the time"),
        ("lab", "llama.cpp-438/run", "assumed", "1.7 times their time in the kernel"),
        ("lab-gpu", "vllm-gpu-85/run", "assumed", "0.7 ms"),
        ("lab-gpu", "vllm-gpu-88/run", "assumed", "0.333 of the sampler's time"),
        ("watch", "quota", "modelled", None),
        ("watch", "one-slot", "assumed", "as much as 4 prompt tokens"),
        ("traces-h200", "0.5b-eager", "assumed", "1.8 times as long"),
        ("programs-h200", "starving_loader/faulty", "modelled", None),
    ],
)
def test_a_constant_that_sets_the_loss_is_named(archive, run, source, said, tmp_path):
    first = analyse(unpack(archive, tmp_path) / run, html=False).findings[0]
    assert (first.gain_source, bool(first.assumptions)) == (source, bool(said))
    assert said is None or said in " ".join(first.assumptions)


def test_every_assumption_is_used_and_made_in_one_place():
    source = Path(stallscope.__file__).parent
    names = {
        file: {
            node.id for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Name)
        }
        for file in source.rglob("*.py")
        if "timeline.assumptions import" in file.read_text(encoding="utf-8")
    }
    defined = {n for n, one in vars(assumptions).items() if isinstance(one, assumptions.Assumption)}
    assert defined <= set().union(*names.values())


def test_only_a_trial_from_the_diagnosed_server_measures_a_gain(tmp_path):
    first = unpack("proof-h100", tmp_path) / "first"
    (eager,) = analyse(first, html=False).findings

    def proved(*steps):
        tried = tuple(
            ProofStep(cause, "", "e2e_ms", 2.0, Speedup(gain, None, None), kept, "", f"proof/{n}")
            for n, (cause, gain, kept) in enumerate(steps)
        )
        (first / "proof.json").write_bytes(
            msgspec.json.encode(ProofRecord(tried, "", "", 1.0, (".",), (".",)))
        )
        (finding,) = analyse(first, html=False).findings
        assert finding.predicted_speedup == eager.predicted_speedup
        return finding.gain_source, finding.measured_speedup

    assert proved(("threads", 1.0, False), (eager.cause, 4.7, True)) == ("measured", 4.7)
    assert proved(("threads", 1.3, True), (eager.cause, 4.7, True)) == ("assumed", None)
