"""Turns cases of `benchmarks/watching.py causes` into fixtures.

python tests/watch/pack.py OUT_DIR CASE...
"""

import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.watch import segment_name, stored_segments

HERE = Path(__file__).parent
ONE_RUN = runpy.run_path(str(HERE.parent / "recordings" / "pack.py"))


def pack(source, target):
    """Without the summary, so that each segment is analysed again."""
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(target, "w:xz") as archive:
        run, packed = Path(scratch, "run"), Path(scratch, "segment.tar.xz")
        for name in map(segment_name, stored_segments(source)):
            ONE_RUN["pack"](source / name, packed)
            shutil.unpack_archive(packed, run / name, filter="data")
        shutil.copy(source / MANIFEST_FILE, run)
        archive.add(run, ".", filter=ONE_RUN["without_owner"])


if __name__ == "__main__":
    for case in sys.argv[2:]:
        pack(Path(sys.argv[1], case, "run"), HERE / "recordings" / f"{case}.tar.xz")
