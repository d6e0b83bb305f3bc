"""The commands that read a user's files: `explain`, `trace`, `roofline` and `storage`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, takes
from stallscope.cli.output import Form

_ROOFLINE_FILE, _STORAGE_FILE = "roofline.json", "storage.json"
_SAVED = (
    "Logs, saved /metrics pages and benchmark results, also gzipped or pasted into one text. "
    "With - or none, standard input."
)
_TRACES = (
    "PyTorch profiler JSON, Nsight Systems SQLite or Nsight Compute CSV, or a folder of ranks."
)
_WHAT_IF = (
    "Replay with no-sync[:TEXT], graph, fuse[:TEXT], faster[:TEXT]=FACTOR, on-time:RANK or "
    "prepare-first. Several are also replayed together."
)
_MODEL = "A folder, a config.json, a .gguf or .safetensors file, or OWNER/NAME on the hub."
_DEVICE = "One like 'H100 SXM', or cpu or cuda to measure. By default this host's GPU, else cpu."
_MAPPED = "A large file that a program maps, such as weights or a table. It is only read."
_floor = partial(option, panel="Floors")
_peak = partial(option, panel="Device")
_step = partial(option, panel="Step")


@takes(
    argument("files", list[Path] | None, "[FILE]...", _SAVED, readable=False),
    _peak("--device", str, "NAME", "The GPU, if the logs do not name it."),
    _peak("--bandwidth-gbs", float, "X", "Its memory bandwidth, in GB/s."),
    *o.NEW_RUN,
)
def explain(form: Form, files: list[Path] | None = None, **given: Any) -> None:
    """Diagnose servers from their logs and saved /metrics pages."""
    if not files and os.isatty(0):
        raise stallscope.InputError("give a log or a saved /metrics page, or pipe one in")
    output.print_result(stallscope.explain(files or ["-"], **given), form)


@takes(
    argument("files", list[Path], "FILE_OR_DIR...", _TRACES, readable=False),
    option("--what-if", list[str], "CHANGE", _WHAT_IF),
    option("--against", list[Path], "FILE_OR_DIR", "An earlier trace to compare with."),
    _floor("--model", str, "MODEL", "The traced model, as for roofline."),
    _floor("--device", str, "NAME", "The GPU, if the trace does not name it."),
    _floor("--bandwidth-gbs", float, "X", "Its memory bandwidth, in GB/s."),
    o.RAY,
    option("--workers", int, "N", "Files read at once, with --ray.", "its CPUs"),
    *o.NEW_RUN,
)
def trace(files: list[Path], form: Form, **given: Any) -> None:
    """Find the time lost in a profiler's trace, and each fix's gain."""
    with output.progress_bar() as progress:
        result = stallscope.trace(files, progress=progress, **given)
    output.print_result(result, form)


@takes(
    argument("model", str, "MODEL", _MODEL),
    _peak("--bandwidth-gbs", float, "X", "One device's memory bandwidth, in GB/s."),
    _peak("--tflops", float, "X", "One device's dense TFLOP/s."),
    _peak("--memory-gib", float, "X", "One device's memory, in GiB."),
    _peak("--device", str, "NAME", _DEVICE),
    _step("--batch", int, "N", "Sequences that decode; 0 for a prefill alone.", default=1),
    _step("--context", int, "N", "Tokens that each of them has cached.", default=0),
    _step("--prefill-tokens", int, "N", "Tokens of a new prompt in the same step.", default=0),
    _step("--tensor-parallel", int, "N", "Devices that split each layer.", default=1),
    _step("--pipeline-parallel", int, "N", "Stages that split the layers.", default=1),
    _step("--dtype", str, "TYPE", "Cast to bfloat16, float16 or float32."),
    _step("--kv-dtype", str, "TYPE", "One of those, or fp8, q8_0 or q4_0."),
    *o.PRINTED,
    option("--out", Path, "DIR", f"Write {_ROOFLINE_FILE} and report.html there."),
    o.NO_HTML,
)
def roofline(form: Form, html: bool, out: Path | None = None, **given: Any) -> None:
    """Say whether a model fits a device, and its step's least time."""
    from stallscope.cli.json_output import write_result
    from stallscope.workflows.pages import PAGE_FILE, check_replaceable, with_page

    result = stallscope.roofline(**given)
    if out:
        if html:
            check_replaceable(out / PAGE_FILE)
        write_result(result, out / _ROOFLINE_FILE)
        result = with_page(result, out) if html else result
    output.print_result(result, form)


@takes(
    argument("file", Path, "FILE", _MAPPED, readable=False),
    option("--seconds", float, "S", "How long to read at each depth.", default=5),
    *o.PRINTED,
    option("--out", Path, "DIR", f"Also write {_STORAGE_FILE} there."),
    o.NO_HTML_IGNORED,
)
def storage(form: Form, html: bool, out: Path | None = None, **given: Any) -> None:
    """Time a mapped file's drive, and predict what prefetching gains."""
    from stallscope.cli.json_output import write_result
    from stallscope.run.writer import check_unused

    if out:
        check_unused(out)
    result = stallscope.storage(**given)
    if out:
        write_result(result, out / _STORAGE_FILE)
    output.print_result(result, form)
