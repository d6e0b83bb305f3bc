"""Makes stallscope's plugins loadable by a server whose Python environment has no stallscope."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from stallscope.engines.catalogue import KNOWN
from stallscope.launch.janitor import temporary_folder
from stallscope.run.spool import PROBE_VARIABLE

_ENTRIES = "stallscope = stallscope.probe:register\nstallscope-tuning = stallscope.tuning:register"


@contextmanager
def plugin_site(environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Only this package gets on the path, none of our dependencies."""
    with temporary_folder() as site:
        info = Path(site, "stallscope_probe-0.dist-info")
        info.mkdir()
        Path(site, "stallscope").symlink_to(Path(__file__).resolve().parents[1])
        (info / "METADATA").write_text(
            "Metadata-Version: 2.1\nName: stallscope-probe\nVersion: 0\n"
        )
        groups = {engine.plugin_group for engine in KNOWN if engine.plugin_group}
        (info / "entry_points.txt").write_text(
            "".join(f"[{group}]\n{_ENTRIES}\n" for group in groups)
        )
        yield {
            "PYTHONPATH": os.pathsep.join([site, *filter(None, [environment.get("PYTHONPATH")])])
        }


@contextmanager
def probe_environment() -> Iterator[dict[str, str]]:
    """Variables for the server."""
    with (
        plugin_site(os.environ) as paths,
        temporary_folder() as spool,
    ):
        yield paths | {PROBE_VARIABLE: os.environ.get(PROBE_VARIABLE) or spool}
