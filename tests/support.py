"""Helpers that tests share."""

import json
import subprocess
import sys
import tarfile
import time
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from needs import PUBLIC_TRACES, require
from stallscope import InputError, Load, bench
from stallscope.cli.schemas import OUTPUTS, schema_of
from stallscope.engines.pasted import Pasted
from stallscope.run.clock import WallClock
from stallscope.run.manifest import Caches, Hardware, Manifest, Server, Stage, Workload
from stallscope.run.reader import read_run
from stallscope.run.tables import Outcome

RECORDINGS = Path(__file__).parent / "recordings"
SAMPLES = Path(__file__).with_name("samples.tar.xz")
COMMAND = [sys.executable, "-m", "stallscope"]


def stallscope(*arguments):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )


def stallscope_json(*arguments, status=0):
    done = stallscope(*arguments, "--json")
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return conforming(json.loads(done.stdout), arguments)


def conforming(document, arguments):
    """To the schema of the command that printed it."""
    command = " ".join(map(str, arguments[:2]))
    schema = schema_of(command if command in OUTPUTS else arguments[0])
    Draft202012Validator(json.loads(schema)).validate(document)
    return document


def measure(mock, **load):
    return bench(mock.url, Load(**{"output_tokens": 3, **load}), html=False)


def warns(result, text):
    return any(text in warning for warning in result.warnings)


def wait_for_outcomes(run, count):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        try:
            if len(read_run(run).rows(Outcome)) >= count:
                return
        except InputError:
            pass
        time.sleep(0.1)
    raise AssertionError(f"{run} never got {count} outcomes")


def unpack(name, directory):
    with tarfile.open(RECORDINGS / f"{name}.tar.xz") as archive:
        # Debian 12's Python 3.11.2 has no filters.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory / "run")
    return directory / "run"


def recordings(pattern="*"):
    return sorted(f.name.removesuffix(".tar.xz") for f in RECORDINGS.glob(f"{pattern}.tar.xz"))


def cases_in(name):
    """The folders at the top of a recording. Tests list them, so that none can be left out."""
    with tarfile.open(RECORDINGS / f"{name}.tar.xz") as archive:
        tops = (Path(member.name).parts for member in archive if member.isfile())
        return sorted({parts[0] for parts in tops if len(parts) > 1})


@cache
def sample_bytes():
    """What real engines sent and wrote, by name. Two traces are cut to a few decode steps."""
    with tarfile.open(SAMPLES) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def sample(name):
    """One of those files or folders, written to the test's directory, or a public trace."""
    if name.startswith(PUBLIC_TRACES.name):
        require("public-traces")
        return PUBLIC_TRACES.parent / name
    for member, content in sample_bytes().items():
        if Path(member).is_relative_to(name):
            Path("samples", member).parent.mkdir(parents=True, exist_ok=True)
            Path("samples", member).write_bytes(content)
    return Path("samples", name).resolve(strict=True)


def manifest():
    return Manifest(
        command="diagnose",
        started_ns=0,
        wall_clock=WallClock(0, 0),
        versions={},
        workload=Workload(
            model="m",
            arrival="poisson",
            warmup=0,
            seed=0,
            timeout_s=10.0,
            stages=(Stage(1, requests=1),),
        ),
        server=Server("http://127.0.0.1:1", "other"),
        hardware=Hardware("Linux", "cpu", 2, 2**30),
        caches=Caches("", "", ""),
    )


# What a shared machine may really do to a healthy server: take its CPU, or its core's other half.
OF_A_SHARED_MACHINE = {"cpu-contention", "slow-steps"}


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def checked(diagnosis):
    """What holds for any diagnosis: the budget adds up, and the replay matches the run."""
    total_s = sum(stage.e2e_ms.mean * stage.requests.ok for stage in diagnosis.stages) / 1000
    assert sum(line.seconds for line in diagnosis.budget) == pytest.approx(total_s, rel=0.01)
    assert diagnosis.replay_error <= 0.03
    return diagnosis


def build_library(source, target):
    """One of the stand-ins in `tests/native`."""
    require("cc")
    source = Path(__file__).parent / "native" / source
    subprocess.run(["cc", "-O0", "-shared", "-fPIC", "-o", target, source], check=True)
    return target


def wait_until(condition, patience_s=30):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


def read_pasted(path):
    (pasted := Pasted()).add(path, str(path))
    return pasted
