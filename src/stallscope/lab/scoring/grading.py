"""Diagnoses a recording at each level of access, and only then reads the ground truth."""

import re
from pathlib import Path

from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.results import Diagnosis
from stallscope.lab.scoring.card import Answer, ScoredCase
from stallscope.lab.scoring.levels import at_each_level
from stallscope.lab.scoring.thresholds import alerts
from stallscope.lab.scoring.truth import METRICS_FILE, RUN_DIRECTORY, TRUTH_FILE, Truth
from stallscope.lab.scoring.vllm_doctor import run_vllm_doctor
from stallscope.run.reader import read_run
from stallscope.run.stored import read_document
from stallscope.run.tables import PromptMatch, Request

THRESHOLDS, DOCTOR = "thresholds", "vllm-doctor"


def grade_case(directory: Path, doctor: Path | None = None) -> ScoredCase:
    run, page = read_run(directory / RUN_DIRECTORY), directory / METRICS_FILE
    diagnoses = {name: Analysis(seen, "").diagnose() for name, seen in at_each_level(run).items()}
    truth = read_document(directory / TRUTH_FILE, Truth, "run the case again")
    if truth.is_drawn:
        return ScoredCase(truth, {name: _first_finding(one) for name, one in diagnoses.items()})
    answers = {name: _answer(diagnosis, truth) for name, diagnosis in diagnoses.items()}
    answers[THRESHOLDS] = Answer(tuple(alerts(run)))
    if doctor and run.manifest.server.engine == "vllm" and page.is_file():
        shares = bool(run.column(Request, "shared_tokens").any() or len(run.tables[PromptMatch]))
        answers[DOCTOR] = Answer(
            tuple(run_vllm_doctor(doctor, page.read_bytes(), shares_text=shares))
        )
    return ScoredCase(truth, answers)


def _first_finding(diagnosis: Diagnosis) -> Answer:
    found, words, speedup = tuple(one.cause for one in diagnosis.findings), [], None
    for first in diagnosis.findings[:1]:
        changes = (c for one in diagnosis.remedies if one.cause == first.cause for c in one.changes)
        words = [
            first.culprit or "",
            *(w for c in changes for w in (*c.flags, *c.drop, *c.env, *c.unset)),
        ]
        speedup = first.predicted_speedup
    names = tuple(dict.fromkeys(re.findall(r"[\w-]+", " ".join(words))))
    return Answer(found, speedup, assessment=diagnosis.assessment.value, names=names)


def _answer(diagnosis: Diagnosis, truth: Truth) -> Answer:
    found = tuple(finding.cause for finding in diagnosis.findings)
    named = [finding for finding in diagnosis.findings if finding.cause in truth.causes]
    predicted = holds = None
    if named and truth.delays_first_token_only:
        predicted = named[0].predicted_ttft_speedup
    elif len(named) == len(truth.causes) == 1 and truth.measured_speedup:
        predicted = named[0].predicted_speedup
        low, high = named[0].predicted_speedup_low, named[0].predicted_speedup_high
        holds = low <= truth.measured_speedup <= high
    elif len(named) == len(truth.causes) == len(found) == 2:
        predicted = named[0].predicted_speedup * named[1].speedup_after_other_fixes
    return Answer(found, predicted, holds, diagnosis.unexplained_share)
