"""Makes stallscope's plugins loadable by a server whose Python environment has no stallscope."""

import os
from collections.abc import Iterator, Mapping
from configparser import ConfigParser
from contextlib import contextmanager
from pathlib import Path

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.launch.cleanup import temporary_folder
from stallscope.run.spool import PROBE_VARIABLE

# Entry points by group and name.
Plugins = Mapping[str, Mapping[str, str]]


@contextmanager
def plugin_site(
    environment: Mapping[str, str], more: Plugins | None = None
) -> Iterator[dict[str, str]]:
    """Only this package gets on the path, none of our dependencies."""
    with temporary_folder() as site:
        info = Path(site, "stallscope_probe-0.dist-info")
        info.mkdir()
        Path(site, "stallscope").symlink_to(Path(__file__).resolve().parents[1])
        (info / "METADATA").write_text(
            "Metadata-Version: 2.1\nName: stallscope-probe\nVersion: 0\n"
        )
        groups = {e.plugin_group: dict(e.plugins) for e in WITH_METRICS if e.plugin_group}
        for group, plugins in (more or {}).items():
            groups[group] = {**groups.get(group, {}), **plugins}
        entry_points = ConfigParser()
        entry_points.read_dict(groups)
        with (info / "entry_points.txt").open("w") as file:
            entry_points.write(file)
        yield {
            "PYTHONPATH": os.pathsep.join([site, *filter(None, [environment.get("PYTHONPATH")])])
        }


@contextmanager
def probe_environment(more: Plugins | None = None) -> Iterator[dict[str, str]]:
    """The environment variables that make a server load the probe."""
    with (
        plugin_site(os.environ, more) as paths,
        temporary_folder() as spool,
    ):
        yield paths | {PROBE_VARIABLE: os.environ.get(PROBE_VARIABLE) or spool}
