"""Turns the first repeat of cases from `benchmarks/accuracy.py` into fixtures.

    python tests/recordings/pack.py PREFIX OUT_DIR [CASE...]

Cgroups and bystanders of the recording host get neutral names; every number stays as recorded.
What was injected goes into `truth.json`, which the analysis never sees.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from msgspec.structs import replace

from stallscope.run.catalogue import TABLES
from stallscope.run.reader import read_run
from stallscope.run.tables import Neighbour
from stallscope.run.writer import RunWriter

HERE = Path(__file__).parent


def anonymous(row, aliases):
    if isinstance(row, Neighbour) and not row.name.startswith("python"):
        return replace(row, name="other")
    for field in {"path", "cpu_cgroup"} & set(row.__struct_fields__):
        parts = getattr(row, field).split("/")
        names = [part and aliases.setdefault(part, f"group{len(aliases)}") for part in parts]
        row = replace(row, **{field: "/".join(names)})
    return row


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def pack(source, target):
    run, aliases = read_run(source), {}
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(target, "w:xz") as archive:
        writer = RunWriter(Path(scratch), run.manifest)
        for row_type in TABLES:
            for row in run.rows(row_type):
                writer.emit(anonymous(row, aliases))
        writer.close(run.manifest.ending)
        for file in sorted(writer.path.iterdir()):
            archive.add(file, file.name, filter=without_owner)


def main(prefix, out, *cases):
    file = HERE / "truth.json"
    truth = json.loads(file.read_text()) if file.exists() else {}
    for score in json.loads(Path(out, "scores.json").read_text()):
        if score["run"].endswith("-0") and (not cases or score["name"] in cases):
            name, speedup = f"{prefix}-{score['name']}", score["measured_speedup"]
            pack(Path(out, score["run"], "run"), HERE / f"{name}.tar.xz")
            truth[name] = {
                "cause": score["cause"],
                "measured_speedup": speedup and round(speedup, 3),
            }
    file.write_text(json.dumps(truth, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
