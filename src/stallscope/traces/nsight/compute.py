"""Reads the counters of Nsight Compute from its CSV."""

from collections import defaultdict

from stallscope.errors import InputError
from stallscope.run.quantities import decimal_marks, parse_number
from stallscope.run.trace_tables import TraceFile
from stallscope.traces.nsight import metrics
from stallscope.traces.nsight.sheet import Cell, Sheet
from stallscope.traces.source import NOT_A_TRACE, NoTraceError, Source
from stallscope.traces.store import FileInfo, Store

_NO_VALUES = ("", "-", "n/a", "na", "nan", "-nan", "inf", "null", "none", "#n/a")
_REMEDY = "give the output of `LC_ALL=C ncu --csv` unchanged"


def read_nsight_compute(source: Source, store: Store) -> FileInfo:
    sheet = Sheet(source)
    cells = [cell for cell in sheet if _has_value(cell)]
    if not cells:
        raise NoTraceError(source.path, _why_empty(sheet))
    numbers = [parse_number(cell.text.removesuffix("%").strip()) for cell in cells]
    marks = decimal_marks(numbers)
    launches: defaultdict[tuple[object, str], dict[str, float]] = defaultdict(dict)
    for cell, number in zip(cells, numbers, strict=True):
        try:
            value = _value(cell, number, marks, sheet.delimiter) * _scale(cell)
        except ValueError as error:
            raise InputError(f"{source.path}, line {cell.line}: {error}; {_REMEDY}") from error
        launches[cell.launch, cell.kernel][metrics.METRICS[cell.metric]] = value
    store.add_rows([metrics.counters(kernel, values) for (_, kernel), values in launches.items()])
    cut_short = sheet.cut_short or source.truncated
    file = TraceFile(source.name, "nsight-compute", source.size_bytes, cut_short, sheet.skipped)
    return FileInfo(file)


def _has_value(cell: Cell) -> bool:
    # The details page has this name twice: for a share of the caches' peak, and for bytes.
    other_throughput = cell.metric == "memory throughput" and cell.unit == "%"
    return cell.text.lower() not in _NO_VALUES and not other_throughput


def _value(cell: Cell, number: dict[str, float], marks: set[str], delimiter: str) -> float:
    values = set(number.values())
    if not values:
        raise ValueError(f"{cell.metric} is {cell.text[:40]!r}, which is not a number")
    if len(values) == 1:
        return values.pop()
    if len(marks) == 1:
        return number[min(marks)]
    if metrics.is_whole(cell.unit):
        return max(values)
    # `ncu` never writes three decimals, and a comma-separated file has no decimal commas.
    if not marks and delimiter == "," and "," in cell.text:
        return number["."]
    raise ValueError(
        f"{cell.text!r} may be {min(values):g} or {max(values):g}, and the other numbers do not "
        "show which mark is the decimal one"
    )


def _scale(cell: Cell) -> float:
    if scale := metrics.scale(metrics.METRICS[cell.metric], cell.unit):
        return scale
    problem = f"the unknown unit {cell.unit[:40]!r}" if cell.unit else "no unit"
    raise ValueError(f"{cell.metric} has {problem}")


def _why_empty(sheet: Sheet) -> str:
    if "ERR_NVGPUCTRPERM" in sheet.error_line:
        return "says that `ncu` may not read the GPU's counters; run it as root"
    if sheet.error_line:
        return "says that `ncu` failed or profiled no kernel; see its lines that start with =="
    if sheet.delimiter:
        return (
            "lists kernels, but no duration, traffic or throughput from Nsight Compute; "
            "record them with `ncu --csv --set basic`"
        )
    return NOT_A_TRACE
