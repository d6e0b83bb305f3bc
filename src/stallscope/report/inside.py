"""What the probe, NVML and `--deep` saw, as sections of text for the terminal and the page."""

from collections.abc import Iterator, Sequence

from stallscope.diagnosis.load.device_time import BUSY_PARTS, DeviceSecond
from stallscope.diagnosis.load.stalls import Stall
from stallscope.diagnosis.results import Diagnosis
from stallscope.report.bars import stacks
from stallscope.report.memory import host_memory_section
from stallscope.report.sheets import Section, Sheet
from stallscope.report.startup import startup_sections
from stallscope.signals.deep import Absence, Deep
from stallscope.signals.footprint import GpuUse, PhaseMemory, Window
from stallscope.signals.links import Link

_BRIEF_SECONDS, _PAGE_SECONDS = 12, 30
_BRIEF_ITEMS = 3
_NAMED_VICTIMS = 8
_KERNEL_NAME = 80
_LEAST_SHARE = 0.005
_HEADINGS = ("Decode", "Prefill", "Sampling", "Copies", "Other rank", "Other process")


def sections(diagnosis: Diagnosis, *, brief: bool) -> list[Section]:
    """`brief` leaves what is long to the page and the JSON."""
    most = _BRIEF_ITEMS if brief else None
    every = [
        _device(
            diagnosis.device_seconds, diagnosis.gpu, _BRIEF_SECONDS if brief else _PAGE_SECONDS
        ),
        Section("The GPUs' links", lines=list(map(_link, diagnosis.gpu_links))),
        _stalls(diagnosis.stalls, most),
        _memory(diagnosis.memory),
        host_memory_section(diagnosis.host_memory),
        *(_window(window, most) for window in diagnosis.kernel_windows[:most]),
        *([_deep(diagnosis.deep, most)] if diagnosis.deep else []),
        *startup_sections(diagnosis.startup, brief=brief),
    ]
    return [section for section in every if section.sheet or section.lines]


def _device(seconds: Sequence[DeviceSecond], gpu: GpuUse | None, most: int) -> Section:
    lines = list(_counters(gpu)) if gpu else []
    if not seconds:
        return Section("The GPU", lines=lines)
    parts = [
        (part, heading)
        for part, heading in zip(BUSY_PARTS, _HEADINGS, strict=True)
        if any(getattr(second, part) >= _LEAST_SHARE for second in seconds)
    ]
    rows = [
        (
            f"{second.start_s:.0f}",
            "-" if second.utilization is None else f"{second.utilization:.0%}",
            *(f"{getattr(second, part):.0%}" for part, _ in parts),
            f"{sum(second.idle.values()):.0%}",
            _idle_reasons(second),
        )
        for second in seconds[:most]
    ]
    headings = ("Second", "utilization.gpu", *(h for _, h in parts), "Idle", "Because of")
    more = [f"--json has all {len(seconds)} seconds."] * (len(seconds) > most)
    return Section("The device's time", Sheet(headings, rows), more + lines)


def _idle_reasons(second: DeviceSecond) -> str:
    reasons = sorted(second.idle.items(), key=lambda reason: -reason[1])[:_BRIEF_ITEMS]
    return ", ".join(f"{name} {share:.0%}" for name, share in reasons if share >= _LEAST_SHARE)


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


def _stalls(stalls: Sequence[Stall], most: int | None) -> Section:
    worst = sorted(stalls, key=lambda stall: -stall.seconds * stall.victim_count)[:most]
    lines = []
    for stall in (stall for stall in stalls if stall in worst):
        victims = ", ".join(map(str, stall.victims[:_NAMED_VICTIMS]))
        if (others := stall.victim_count - _NAMED_VICTIMS) > 0:
            victims += f" and {others} more"
        lines.append(
            f"At {stall.start_s:.2f} s, {stall.seconds * 1000:.0f} ms of {stall.cause}"
            + (f": {stall.culprit}" if stall.culprit else "")
            + f". It held request(s) {victims}."
            + (f" The engine was in {stall.stack.splitlines()[0]}." if stall.stack else "")
        )
    return Section("The costliest stalls", lines=lines)


def _memory(phases: Sequence[PhaseMemory]) -> Section:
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
    return Section("Memory, MiB", Sheet(headings, rows, bars) if rows else None)


def _memory_parts(phase: PhaseMemory) -> dict[str, float]:
    allocated, kv = phase.allocated_bytes or 0, phase.kv_bytes or 0
    return {
        "weights and other tensors": max(allocated - kv, 0),
        "KV cache": kv,
        "reserved, not allocated": max((phase.reserved_bytes or 0) - allocated, 0),
        "outside": phase.outside_bytes or 0,
    }


def _window(window: Window, most: int | None) -> Section:
    line = (
        f"{window.kernels} kernels and copies kept the GPU busy for "
        f"{window.gpu_busy_us / 1000:.1f} of {window.seconds * 1000:.0f} ms; the copies took "
        f"{window.copies_us / 1000:.2f} ms."
    )
    kernels = window.top_kernels[:most]
    rows = [(k.name[:_KERNEL_NAME], f"{k.count:,}", f"{k.total_us / 1000:.2f}") for k in kernels]
    bars = stacks([{"kernel time": kernel.total_us} for kernel in kernels])
    sheet = Sheet(("Kernel", "Count", "ms"), rows, bars) if rows else None
    when = "at a stall" if window.trigger == "stall" else "after the load"
    return Section(f"Kernels {when}, at {window.start_s:.2f} s", sheet, [line])


def _deep(deep: Deep, most: int | None) -> Section:
    rows = [
        (
            c.name,
            f"{c.count:,}",
            f"{c.total_s:.3f}",
            *(f"{us:,.0f}" for us in (c.p50_us, c.p99_us, c.max_us)),
        )
        for c in sorted(deep.cuda_calls, key=lambda call: -call.total_s)
    ]
    lines = [
        f"At {launch.start_s:.2f} s, {launch.name} took {launch.ms:.1f} ms, of which "
        f"{launch.off_cpu_ms:.1f} ms off the CPU"
        + (f": {launch.taken_by}." if launch.taken_by else ".")
        for launch in deep.slow_launches[:most]
    ]
    if deep.host_work_s is not None and deep.polling_s is not None:
        lines.append(
            f"On the CPU: {deep.host_work_s:.2f} s of work, and {deep.polling_s:.2f} s of polling "
            "for the GPU."
        )
    for heading, absences in (("Preempted by", deep.preempted_by), ("Blocked in", deep.blocked_in)):
        lines += [f"{heading}: {_absences(absences[:most])}."] * bool(absences)
    for stack in deep.stacks[:most]:
        state = f"running in {stack.library or 'unknown code'}" if stack.on_cpu else "asleep"
        lines.append(
            f"In stalls, {stack.count} time(s), {state}: {' < '.join(stack.frames[:most])}"
        )
    headings = "CUDA call", "Count", "Seconds", "p50, us", "p99, us", "Max, us"
    return Section("The engine's thread", Sheet(headings, rows) if rows else None, lines)


def _absences(absences: Sequence[Absence]) -> str:
    return "; ".join(f"{a.name}, {a.count} time(s), {a.seconds:.3f} s" for a in absences)
