"""Turns recordings into fixtures.

    python tests/recordings/pack.py lab NAME CASE_DIR...   of `stallscope lab run`
    python tests/recordings/pack.py runs NAME RUN_DIR...    of `diagnose` or `watch`
    python tests/recordings/pack.py proof RUN_DIR          of `diagnose --prove`
    python tests/recordings/pack.py tuning RUN_DIR...      of `benchmarks/tuning/server.py`
    python tests/recordings/pack.py watch OUT_DIR          of `benchmarks/watching.py`
    python tests/recordings/pack.py predict DIR...         of `benchmarks/predicting/measure.py`
    python tests/recordings/pack.py history OUT_DIR...     of `incident_lab.py` and `on_call.py`

It needs `tests` in PYTHONPATH. Directories, cgroups and bystanders of the recording host get
neutral names. Chunks' times are cut to a microsecond, and every other number stays as recorded.
What was injected goes into `truth.json`, which the analysis never sees.
"""

import json
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
from collections import defaultdict
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np
from monitoring import Stored, ask, prometheus, save
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from stallscope.lab.scoring.truth import RUN_DIRECTORY, TRUTH_FILE
from stallscope.monitoring.hosts import HOST_NAMES
from stallscope.monitoring.names import known_as
from stallscope.run.catalogue import TABLES
from stallscope.run.documents import replace_file
from stallscope.run.experiment import PROOF_FILE
from stallscope.run.manifest import MANIFEST_FILE, Manifest
from stallscope.run.memory_tables import MappedFile
from stallscope.run.probe_tables import BatchMember, EngineSetting, Sequence, Step
from stallscope.run.reader import read_tables
from stallscope.run.stored import command_of, read_manifest
from stallscope.run.tables import Chunk, Metric, Neighbour, Outcome, Process, Request
from stallscope.run.watch import WatchManifest, segment_name, stored_segments
from stallscope.run.writer import RunWriter
from stallscope.tuning.messages import PREFIX

HERE = Path(__file__).parent
DIRECTORIES = re.compile(r"/(?:root|home|work|tmp)/(?:[\w.-]+/)*")
_WORDS = {"id": lzma.FILTER_LZMA2, "lc": 0, "lp": 3, "pb": 3, "nice_len": 128}
REMOTE = Request, Chunk, Outcome, Metric, Step, Sequence, BatchMember, EngineSetting
FILTERS = [
    # For 64-bit times and counters that grow slowly, for other columns, and for text.
    [{"id": lzma.FILTER_DELTA, "dist": 8}, _WORDS],
    [_WORDS],
    [{"id": lzma.FILTER_LZMA2, "pb": 0, "nice_len": 128}],
]


def anonymous(row, aliases):
    if isinstance(row, Chunk):
        return replace(row, time_ns=row.time_ns & -1024)
    if isinstance(row, Neighbour) and not row.name.startswith("python"):
        return replace(row, name="other")
    if isinstance(row, MappedFile):
        return replace(row, path=f"/data/{Path(row.path).name}")
    for field in {"path", "cpu_cgroup"} & set(row.__struct_fields__):
        parts = getattr(row, field).split("/")
        names = [part and aliases.setdefault(part, f"group{len(aliases)}") for part in parts]
        row = replace(row, **{field: "/".join(names)})
    return row


def without_directories(value, kind):
    text = DIRECTORIES.sub("/data/", msgspec.json.encode(value).decode())
    return msgspec.json.decode(text, type=kind)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def copy_run(source, target, without=()):
    run, aliases = read_tables(source), {}
    writer = RunWriter(target, without_directories(run.manifest, Manifest))
    for row_type in (one for one in TABLES if one not in without):
        for row in run.rows(row_type):
            writer.emit(anonymous(row, aliases))
    writer.close(run.manifest.ending)
    for part in Path(source).glob("parts/*"):
        copy_run(part, target / "parts" / part.name, without)


def archive(directory, target):
    """Each kind of table goes into the stream whose filters suit it. xz reads them as one."""
    kinds, streams = defaultdict(bytes), [b""] * len(FILTERS)
    for path in sorted(Path(directory).rglob("*")):
        if path.is_file():
            member = tarfile.TarInfo(str(path.relative_to(directory)))
            member.size = len(data := path.read_bytes())
            kind = path.name if path.suffix == ".arrows" else ""
            kinds[kind] += member.tobuf() + data + bytes(-len(data) % tarfile.BLOCKSIZE)
    for _, members in sorted(kinds.items()):
        sizes = [len(lzma.compress(members, filters=filters)) for filters in FILTERS]
        streams[sizes.index(min(sizes))] += members
    streams[-1] += bytes(2 * tarfile.BLOCKSIZE)
    packed = (lzma.compress(data, filters=f) for data, f in zip(streams, FILTERS, strict=True))
    Path(target).write_bytes(b"".join(packed))


def pack_lab(name, *cases):
    with tempfile.TemporaryDirectory() as scratch:
        for case in map(Path, cases):
            copy_run(case / RUN_DIRECTORY, Path(scratch, case.name, RUN_DIRECTORY))
            shutil.copy(case / TRUTH_FILE, Path(scratch, case.name))
        archive(scratch, HERE / f"{name}.tar.xz")


def pack_runs(name, *runs):
    """A run whose name ends in `-metrics` keeps no other table; with `-remote`, only what a
    client on another host has, and the probe's steps."""
    with tempfile.TemporaryDirectory() as scratch:
        for run in map(Path, runs):
            copy = copy_watch if command_of(run) == "watch" else copy_run
            without = [one for one in TABLES if one is not Metric] * run.name.endswith("-metrics")
            if run.name.endswith("-remote"):
                without = [one for one in TABLES if one not in REMOTE]
            copy(run, Path(scratch, run.name), without)
        archive(scratch, HERE / f"{name}.tar.xz")


def pack_predict(*folders):
    """Each fitting run with what the fit reads of it, and its points. A folder may lack the run."""
    read = Request, Chunk, Outcome, Process, Metric
    with tempfile.TemporaryDirectory() as scratch:
        for folder in map(Path, folders):
            (target := Path(scratch, folder.name)).mkdir()
            if (folder / "fit").exists():
                copy_run(folder / "fit", target / "fit", [one for one in TABLES if one not in read])
            shutil.copy(folder / "points.jsonl", target)
        archive(scratch, HERE / "predict.tar.xz")


def copy_tree(source, folder, without=()):
    """Without the logs and plans, which hold the server's command."""
    for file in sorted(Path(source).rglob("*.json*"), key=lambda file: len(file.parts)):
        target = folder / file.relative_to(source)
        if file.name == MANIFEST_FILE and command_of(file.parent) == "diagnose":
            copy_run(file.parent, target.parent, without)
        elif file.name != PROOF_FILE:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)


def pack_proof(run):
    with tempfile.TemporaryDirectory() as scratch:
        copy_tree(run, Path(scratch, "first"))
        archive(scratch, HERE / "proof-h100.tar.xz")


def pack_tuning(*runs):
    """Of a validation's logs, only the plugin's lines. Its host and steps are not judged."""
    judged = {"requests", "chunks", "outcomes", "engine_settings", "processes"}
    judged |= {"gpus", "gpu_counters", "gpu_processes"}
    unjudged = [one for one in TABLES if one.table not in judged]
    with tempfile.TemporaryDirectory() as scratch:
        for run in map(Path, runs):
            without = unjudged * any(run.glob("validation-*"))
            copy_tree(run, Path(scratch, run.name), without)
            for log in run.glob("validation-*/*/server-*.log"):
                lines = re.findall(f"{PREFIX}.*\n", log.read_text(errors="replace"))
                Path(scratch, run.name, log.relative_to(run)).write_text("".join(lines))
        archive(scratch, HERE / "tuning-h200.tar.xz")


def copy_watch(source, target, without=()):
    """Without the summary, so that each segment is analysed again."""
    for name in map(segment_name, stored_segments(source)):
        copy_run(source / name, target / name, without)
    manifest = without_directories(read_manifest(source, WatchManifest), WatchManifest)
    replace_file(target / MANIFEST_FILE, manifest)


def pack_watch(out):
    with tempfile.TemporaryDirectory() as scratch:
        for source in Path(out).glob("*/run"):
            copy_watch(source, Path(scratch, source.parent.name))
        archive(scratch, HERE / "watch.tar.xz")


def pack_history(*outs):
    """Only the series that `history` reads."""
    with tempfile.TemporaryDirectory() as scratch:
        for out in map(Path, outs):
            (folder := Path(scratch, out.name)).mkdir()
            shutil.copy(out / TRUTH_FILE, folder)
            series = list(scraped(out) if (out / "data").exists() else in_pages(out))
            read = known_as({one.labels["__name__"] for one in series}, HOST_NAMES)
            save(folder, [one for one in series if one.labels["__name__"] in read])
        with tarfile.open(HERE / "history.tar.xz", "w:xz") as file:
            for path in sorted(Path(scratch).iterdir()):
                file.add(path, path.name, filter=without_owner)


def scraped(out):
    """A series is marked as gone at each scrape of its target that lacks it."""
    end_s = max(one["end_s"] for one in json.loads((out / TRUTH_FILE).read_text()))
    with prometheus(out) as url:
        answer = json.loads(ask(url, "query", query='{job!=""}[2h]', time=end_s + 60))
    every = [Stored(s["metric"], *np.array(s["values"], float).T) for s in answer["data"]["result"]]
    target = itemgetter("job", "instance")
    scrapes_s = {target(one.labels): one.time_s for one in every if one.labels["__name__"] == "up"}
    for one in every:
        # cAdvisor gives its own times.
        if np.isin(one.time_s, time_s := scrapes_s[target(one.labels)]).all():
            values = np.nan * time_s
            values[np.isin(time_s, one.time_s)] = one.values
            one = Stored(one.labels, time_s, values)
        yield one


def in_pages(out):
    samples = defaultdict(list)
    with lzma.open(out / "pages.jsonl.xz", "rt") as file:
        for time_s, page in map(json.loads, file):
            for one in (s for f in text_string_to_metric_families(page) for s in f.samples):
                labels = one.labels | {"__name__": one.name, "job": "vllm", "instance": "vllm:8000"}
                samples[tuple(labels.items())].append((time_s, one.value))
    return [Stored(dict(labels), *np.array(own).T) for labels, own in samples.items()]


if __name__ == "__main__":
    packers = {"lab": pack_lab, "proof": pack_proof, "tuning": pack_tuning, "watch": pack_watch}
    packers |= {"runs": pack_runs, "history": pack_history, "predict": pack_predict}
    packers[sys.argv[1]](*sys.argv[2:])
