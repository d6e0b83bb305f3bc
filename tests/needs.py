"""What tests may need of the machine, and the only way for one to be skipped.

A test declares `@pytest.mark.needs("fio")`, and a fixture or helper calls `require("fio")`. Any
other skip fails, and so does an xfail.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

PUBLIC_TRACES = Path(__file__).parents[2] / "shared" / "samples" / "public-traces"


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def _programs(*names):
    return f"{' and '.join(names)} on the PATH", lambda: all(map(shutil.which, names))


def _later(module, function, *arguments):
    """Every process of the tests imports this file, and few ask."""
    return lambda: getattr(import_module(module), function)(*arguments)


def _cgroup(controller):
    return _later("stallscope.lab.cgroups", "can_make", controller)


def _has_gpu():
    return find_spec("torch") and import_module("torch").cuda.is_available()


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def _may_mount():
    trial = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    return shutil.which("unshare") and not subprocess.run(trial, capture_output=True).returncode


def _may_trace():
    # Mounting takes the same capability.
    return Path("/sys/bus/event_source/devices/uprobe").exists() and _may_mount()


def _drops_pages():
    from stallscope.observe.residency import resident_pages

    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(os.urandom(2**20))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return not all(resident_pages(Path(file.name)))


NEEDS = {
    **{name: _programs(name) for name in ("bash", "c++", "cc", "fio", "fish", "strace")},
    "chromium": ("chromium on the PATH", find_chromium),
    "cpu-cgroup": ("root, to make a CPU cgroup", _cgroup("cpu")),
    "drive": ("a temporary directory on a drive", lambda: has("linux") and _drops_pages()),
    "gpu": ("an NVIDIA GPU, and PyTorch for it", _has_gpu),
    "hosts": ("root and iproute2, to make hosts", _later("namespace_hosts", "can_make_hosts")),
    "ipv6": ("an IPv6 loopback address", _has_ipv6),
    "linux": ("Linux", lambda: sys.platform == "linux"),
    "memory-cgroup": ("root, to make a v1 memory cgroup", _cgroup("memory")),
    "mount": ("root, to mount a small disk", _may_mount),
    "nginx": ("nginx", _later("stallscope.lab.proxies", "find_nginx")),
    "prometheus": _programs("prometheus", "promtool"),
    "public-traces": ("other people's traces, which are not ours to ship", PUBLIC_TRACES.is_dir),
    "tracing": ("root, and a kernel with perf events and uprobes", _may_trace),
    "unified-cgroup": ("root, to freeze a v2 cgroup", _cgroup("unified")),
}
# As pytest words the reason in a report.
_DECLARED = {f"Skipped: needs {what}": name for name, (what, _) in NEEDS.items()}


@cache
def has(name):
    return bool(NEEDS[name][1]())


def require(*names):
    for name in [name for name in names if not has(name)]:
        pytest.skip(f"needs {NEEDS[name][0]}")


def pytest_addoption(parser):
    parser.addoption(
        "--may-lack",
        type=lambda text: text.split(","),
        default=list(NEEDS),
        metavar="NEED,...",
        help="fail the tests that lack any other need",
    )
    parser.addoption("--not-run", type=Path, metavar="FILE", help="list skipped tests there")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*names): skipped without those of tests/needs.py")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


def _fail_unless_declared(report, config):
    if hasattr(report, "wasxfail"):
        del report.wasxfail
        report.outcome, report.longrepr = "failed", "No xfail: pin the miss, see tests/misses.py"
    elif report.skipped and (need := _DECLARED.get(report.longrepr[2])) not in (
        config.getoption("may_lack")
    ):
        why = "--may-lack does not allow it" if need else "undeclared, see tests/needs.py"
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} ({why})"
    return report


# Outside pytest's own wrapper, which marks the xfails.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_unless_declared((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unless_declared((yield), collector.config)


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "workerinput"):  # xdist's controller has all the reports.
        return
    files = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        files[_DECLARED[report.longrepr[2]]][report.nodeid.partition("::")[0]] += 1
    text = "".join(
        f"Not run: {counts.total()} test(s) that need {NEEDS[name][0]}\n"
        + "".join(f"    {file} ({count})\n" for file, count in sorted(counts.items()))
        for name, counts in sorted(files.items())
    )
    if log := config.getoption("not_run"):
        with log.open("a") as file:
            file.write(text)
    else:
        terminalreporter.write(text and f"\n{text}")
