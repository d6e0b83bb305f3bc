"""What the probe, NVML and `--deep` recorded of the engine: GPU time, stalls and memory."""

from collections.abc import Iterator, Sequence

from stallscope.diagnosis.engine.device_time import BUSY_PARTS, DeviceSecond
from stallscope.diagnosis.engine.stalls import Stall
from stallscope.diagnosis.results import Diagnosis
from stallscope.report.bars import stacks
from stallscope.report.document import Block, Detail, Section, Table, Text, detail_of, off_screen
from stallscope.report.results import startup
from stallscope.report.results.verdict import MIN_SHARE
from stallscope.signals.deep import Deep
from stallscope.signals.footprint import GpuUse, PhaseMemory, Window
from stallscope.signals.links import Link
from stallscope.signals.memory import ProcessFootprint
from stallscope.units import counted, duration, size

_BRIEF_SECONDS, _PAGE_SECONDS = 12, 30
_BRIEF_ITEMS = 3
_NAMED_REQUESTS = 8
_MAX_NAME_CHARACTERS = 80
_HEADINGS = ("Decode", "Prefill", "Sampling", "Copies", "Other rank", "Other process")
_HOST_MEMORY = {
    "anonymous_bytes": "anonymous",
    "file_bytes": "file-backed",
    "shared_bytes": "shared",
    "swapped_bytes": "swapped",
}
_UNSWAPPABLE = {"locked_bytes": "locked", "pinned_bytes": "pinned"}
_NOTICEABLE_BYTES = 10**6


def sections(diagnosis: Diagnosis) -> list[Block]:
    windows = enumerate(diagnosis.kernel_windows)
    recorded = [
        _gpu_time(diagnosis.device_seconds, diagnosis.gpu),
        Section("The GPUs' links", [Text(_link(link)) for link in diagnosis.gpu_links]),
        _stalls(diagnosis.stalls),
        _gpu_memory(diagnosis.memory),
        _host_memory(diagnosis.host_memory),
        *(_kernels(window, detail_of(index, _BRIEF_ITEMS)) for index, window in windows),
        *([_engine_thread(diagnosis.deep)] if diagnosis.deep else []),
    ]
    # Logs that time no request are about the start.
    return [*off_screen(recorded), *startup.sections(diagnosis.startup, brief=not diagnosis.budget)]


def _gpu_time(seconds: Sequence[DeviceSecond], gpu: GpuUse | None) -> Section:
    counters = list(map(Text, _counters(gpu))) if gpu else []
    if not seconds:
        return Section("The GPU", counters)
    parts = [
        (part, heading)
        for part, heading in zip(BUSY_PARTS, _HEADINGS, strict=True)
        if any(getattr(second, part) >= MIN_SHARE for second in seconds)
    ]
    rows = [
        (
            f"{second.start_s:.0f}",
            "-" if second.utilization is None else f"{second.utilization:.0%}",
            *(f"{getattr(second, part):.0%}" for part, _ in parts),
            f"{sum(second.idle.values()):.0%}",
            _idle_reasons(second),
        )
        for second in seconds[:_PAGE_SECONDS]
    ]
    headings = ("Second", "utilization.gpu", *(h for _, h in parts), "Idle", "Because of")
    table = Table(headings, rows, brief_rows=range(_BRIEF_SECONDS), total_rows=len(seconds))
    return Section("The device's time", [table, *counters])


def _idle_reasons(second: DeviceSecond) -> str:
    reasons = sorted(second.idle.items(), key=lambda reason: -reason[1])[:_BRIEF_ITEMS]
    return ", ".join(f"{name} {share:.0%}" for name, share in reasons if share >= MIN_SHARE)


def _counters(gpu: GpuUse) -> Iterator[str]:
    shares = {
        "utilization.gpu": gpu.utilization,
        "SMs": gpu.sm_share,
        "tensor cores": gpu.tensor_share,
        "memory bandwidth": gpu.dram_share,
    }
    means = [f"{name} {share:.0%}" for name, share in shares.items() if share is not None]
    if gpu.pcie_received_bytes_per_s is not None and gpu.pcie_sent_bytes_per_s is not None:
        rates = gpu.pcie_received_bytes_per_s / 1e6, gpu.pcie_sent_bytes_per_s / 1e6
        means.append("PCIe {:.0f} MB/s in and {:.0f} out".format(*rates))
    if means:
        yield f"On average: {', '.join(means)}."


def _link(link: Link) -> str:
    now, best = (
        f"{generation or '?'}.0 x{width or '?'}"
        for generation, width in (
            (link.generation, link.width),
            (link.max_generation, link.max_width),
        )
    )
    parts = [f"GPU {link.gpu}: PCIe {now} under load" + f" (it can do {best})" * (now != best)]
    parts += [f"NUMA node {link.numa_node}"] * (link.numa_node is not None)
    parts += [f"to the others {link.peers}"] * bool(link.peers)
    return f"{', '.join(parts)}."


def _stalls(stalls: Sequence[Stall]) -> Section:
    worst = sorted(stalls, key=lambda stall: -stall.seconds * stall.victim_count)[:_BRIEF_ITEMS]
    lines = []
    for stall in stalls:
        requests = ", ".join(map(str, stall.victims[:_NAMED_REQUESTS]))
        if (others := stall.victim_count - _NAMED_REQUESTS) > 0:
            requests += f" and {others} more"
        text = (
            f"At {stall.start_s:.2f} s, {duration(stall.seconds)} of {stall.cause}"
            + (f": {stall.culprit}" if stall.culprit else "")
            + f". It delayed request{'s' * (stall.victim_count != 1)} {requests}."
            + (f" The engine was in {stall.stack.splitlines()[0]}." if stall.stack else "")
        )
        lines.append(Text(text, detail=Detail.BRIEF if stall in worst else Detail.FULL))
    return Section("The costliest stalls", lines)


def _gpu_memory(phases: Sequence[PhaseMemory]) -> Section:
    def mib(size_bytes: int | None) -> str:
        return "-" if size_bytes is None else f"{size_bytes / 2**20:,.0f}"

    ranks = len({phase.rank for phase in phases})
    rows = [
        (
            f"{p.phase}, rank {p.rank}" if ranks > 1 else p.phase,
            *map(mib, (p.allocated_bytes, p.peak_bytes, p.reserved_bytes, p.kv_bytes)),
            mib(p.outside_bytes),
            f"{mib(p.pinned_requested_bytes)} / {mib(p.pinned_taken_bytes)}",
        )
        for p in phases
    ]
    headings = "Phase", "Allocated", "Peak", "Reserved", "KV", "Outside", "Pinned, asked / taken"
    bars = stacks(list(map(_memory_parts, phases)))
    return Section("Memory, MiB", [Table(headings, rows, bars)])


def _memory_parts(phase: PhaseMemory) -> dict[str, float]:
    allocated, kv = phase.allocated_bytes or 0, phase.kv_bytes or 0
    return {
        "weights and other tensors": max(allocated - kv, 0),
        "KV cache": kv,
        "reserved, not allocated": max((phase.reserved_bytes or 0) - allocated, 0),
        "outside": phase.outside_bytes or 0,
    }


def _host_memory(processes: Sequence[ProcessFootprint]) -> Section:
    """PSS splits a shared page among its users, so unlike RSS it may be added up."""

    def totals(kinds: dict[str, str]) -> str:
        sums = {name: sum(getattr(p, kind) or 0 for p in processes) for kind, name in kinds.items()}
        return ", ".join(f"{size(n)} {name}" for name, n in sums.items() if n >= _NOTICEABLE_BYTES)

    held = totals(_HOST_MEMORY)
    among = f"; of that {fixed}" if (fixed := totals(_UNSWAPPABLE)) else ""
    line = f"PSS of the server's {counted(len(processes), 'process')}: {held}{among}."
    return Section("Host memory", [Text(line)] if held else [])


def _kernels(window: Window, detail: Detail) -> Section:
    line = (
        f"{window.kernels} kernels and copies kept the GPU busy for "
        f"{duration(window.gpu_busy_us / 1e6)} of {duration(window.seconds)}; the copies took "
        f"{duration(window.copies_us / 1e6)}."
    )
    rows = [
        (kernel.name[:_MAX_NAME_CHARACTERS], f"{kernel.count:,}", f"{kernel.total_us / 1000:.2f}")
        for kernel in window.top_kernels
    ]
    bars = stacks([{"kernel time": kernel.total_us} for kernel in window.top_kernels])
    table = Table(("Kernel", "Count", "ms"), rows, bars, brief_rows=range(_BRIEF_ITEMS))
    when = "at a stall" if window.trigger == "stall" else "after the load"
    return Section(f"Kernels {when}, at {window.start_s:.2f} s", [table, Text(line)], detail=detail)


def _engine_thread(deep: Deep) -> Section:
    rows = [
        (
            c.name,
            f"{c.count:,}",
            f"{c.total_s:.3f}",
            *(f"{us:,.0f}" for us in (c.p50_us, c.p99_us, c.max_us)),
        )
        for c in sorted(deep.cuda_calls, key=lambda call: -call.total_s)
    ]
    headings = "CUDA call", "Count", "Seconds", "p50, us", "p99, us", "Max, us"
    blocks: list[Block] = [Table(headings, rows)]
    for index, launch in enumerate(deep.slow_launches):
        text = (
            f"At {launch.start_s:.2f} s, {launch.name} took {duration(launch.ms / 1000)}, of which "
            f"{duration(launch.off_cpu_ms / 1000)} off the CPU"
            + (f": {launch.taken_by}." if launch.taken_by else ".")
        )
        blocks.append(Text(text, detail=detail_of(index, _BRIEF_ITEMS)))
    if deep.host_work_s is not None and deep.polling_s is not None:
        work = f"{deep.host_work_s:.2f} s of work, and {deep.polling_s:.2f} s of polling"
        blocks.append(Text(f"On the CPU: {work} for the GPU."))
    for heading, spans in (("Preempted by", deep.preempted_by), ("Blocked in", deep.blocked_in)):
        if off_cpu := [
            f"{one.name}, {counted(one.count, 'time')}, {one.seconds:.3f} s" for one in spans
        ]:
            blocks.append(_listing(heading, off_cpu, "; "))
    for index, stack in enumerate(deep.stacks):
        state = f"running in {stack.library or 'unknown code'}" if stack.on_cpu else "asleep"
        heading = f"In stalls, {counted(stack.count, 'time')}, {state}"
        blocks.append(_listing(heading, stack.frames, " < ", detail_of(index, _BRIEF_ITEMS)))
    return Section("The engine's thread", blocks)


def _listing(
    heading: str, items: Sequence[str], separator: str, detail: Detail = Detail.BRIEF
) -> Text:
    rest = "".join(separator + item for item in items[_BRIEF_ITEMS:])
    return Text(f"{heading}: {separator.join(items[:_BRIEF_ITEMS])}", rest=rest, detail=detail)
