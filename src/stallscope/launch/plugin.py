"""Makes the probe loadable by a server whose Python environment has no stallscope."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stallscope.engines.catalogue import KNOWN
from stallscope.run.spool import PROBE_VARIABLE


@contextmanager
def probe_environment() -> Iterator[dict[str, str]]:
    """Variables for the server. Only this package gets on its path, none of our dependencies."""
    with tempfile.TemporaryDirectory(prefix="stallscope-", ignore_cleanup_errors=True) as scratch:
        site = Path(scratch, "site")
        info = site / "stallscope_probe-0.dist-info"
        info.mkdir(parents=True)
        (site / "stallscope").symlink_to(Path(__file__).resolve().parents[1])
        (info / "METADATA").write_text(
            "Metadata-Version: 2.1\nName: stallscope-probe\nVersion: 0\n"
        )
        groups = {engine.plugin_group for engine in KNOWN if engine.plugin_group}
        (info / "entry_points.txt").write_text(
            "".join(f"[{group}]\nstallscope = stallscope.probe:register\n" for group in groups)
        )
        paths = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
        yield {
            "PYTHONPATH": os.pathsep.join(paths),
            PROBE_VARIABLE: os.environ.get(PROBE_VARIABLE) or scratch,
        }
