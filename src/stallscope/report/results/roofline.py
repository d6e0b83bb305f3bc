"""The document of `roofline`."""

from collections.abc import Iterator

from stallscope.floors.fit import USABLE_SHARE, KvRoom, WouldFit
from stallscope.floors.realistic import Basis
from stallscope.floors.results import Oversized, Roofline, Work
from stallscope.report.document import Block, Document, Items, Plots, Section, Table, Text
from stallscope.report.results import charts, next_steps
from stallscope.units import counted

_SOURCES = {
    "safetensors": "its safetensors headers",
    "gguf": "its GGUF header",
    "config": "its config alone",
}
_ORIGINS = {
    "given": "as given",
    "table": "the published figure",
    "nvml": "from its memory's clock and bus",
    "measured": "measured now",
}
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def document(result: Roofline | Oversized) -> Document:
    findings: list[Block]
    if isinstance(result, Roofline):
        findings, plots = list(map(Text, _bounds(result))), [charts.roofline(result)]
    else:
        findings, plots = [_ways_to_fit(result)], []
    return Document(
        subject=f"{result.model} ({result.architecture}, from {_SOURCES[result.source]})",
        headline=_verdict(result),
        findings=findings,
        body=[Section(_step(result), [_table(result), Text(_parameters(result))]), Plots(plots)],
        warnings=result.warnings,
        next_steps=next_steps.sections(result),
    )


def _parameters(result: Work) -> str:
    text = f"{result.parameters:,} parameters, of which a token uses {result.active_parameters:,}."
    if result.skipped_parameters:
        text += f" {result.skipped_parameters:,} more, in towers or draft layers, are not read."
    return text


def _step(result: Work) -> str:
    step, parts = result.step, []
    if step.sequences:
        context = f"{step.context_tokens:,} tokens of context"
        context = context if step.context_tokens else "no context (see --context)"
        parts.append(f"decodes {counted(step.sequences, 'sequence')} with {context}")
    if step.prefill_tokens:
        parts.append(f"prefills {step.prefill_tokens:,} tokens")
    return f"One step {' and '.join(parts)}"


def _table(result: Work) -> Table:
    moved, done = result.bytes_per_step, result.operations_per_step
    selected = result.experts and f"{result.experts.distinct:.1f} of {result.experts.count}"
    parts = (
        ("Dense weights", moved.dense, done.dense),
        (f"Experts, {selected} a layer", moved.experts, done.experts),
        ("Scales", moved.scales, 0),
        ("KV cache", moved.kv, done.attention),
        ("Recurrent state", moved.state, 0),
        ("Total", moved.total, done.total),
    )
    rows = [
        (part, _scaled(size, "B"), _scaled(operations, "FLOP") * bool(operations))
        for part, size, operations in parts
        if size
    ]
    return Table(("Part", "Bytes", "Operations"), rows)


def _verdict(result: Roofline | Oversized) -> str:
    if isinstance(result, Oversized):
        least = f" It needs {result.least_devices} such devices." if result.least_devices else ""
        return f"It does not fit, so it has no speed: {_footprint(result)}.{least}"
    bound = {"memory-bandwidth": ", bound by memory bandwidth", "compute": ", bound by compute"}
    floor = (
        f"Floor: {_figure(result.floor_ms)} ms a step{bound.get(result.bound or '', '')}; "
        f"at most {_figure(result.max_tokens_per_s)} tokens/s."
    )
    if not (result.realistic_ms and result.realistic_tokens_per_s):
        return floor
    speed = f"{_figure(result.realistic_ms)} ms, {_figure(result.realistic_tokens_per_s)} tokens/s"
    return f"{floor} Realistic: about {speed}."


def _basis(basis: Basis, devices: int) -> str:
    text = f"The realistic time is an estimate from {basis.engine}'s steps in {basis.measured_on}."
    if basis.bound == "host":
        text += " The host's work sets it, and that differs from one host to another."
    if not basis.measured_on_device:
        text += f" It was not measured on {'several devices' if devices > 1 else 'this device'}."
    return text


def _room(result: Work, room: KvRoom) -> str:
    step, kept = result.step, f"With {1 - USABLE_SHARE:.0%} kept for the engine"
    if not room.bytes:
        return f"{kept}, nothing is left for KV cache."
    text = f"{kept}, {_gib(room.bytes)} is left for KV cache"
    text += " on each device" * (step.tensor_parallel * step.pipeline_parallel > 1)
    if room.tokens is not None:
        text += f": {room.tokens:,} tokens"
    if room.sequences is not None:
        text += f", or {counted(room.sequences, 'sequence')} of {step.context_tokens:,}"
    return f"{text}."


def _footprint(result: Work) -> str:
    memory, step = result.memory, result.step
    devices = step.tensor_parallel * step.pipeline_parallel
    text = f"{_gib(memory.weight_bytes)} of weights"
    text += f" and {_gib(memory.cache_bytes)} of cache" * bool(memory.cache_bytes)
    text += f" on each of {devices} devices" * (devices > 1)
    if memory.capacity_bytes is None:
        return text
    return f"{text}, against {_gib(memory.capacity_bytes)} ({result.peaks.device or 'as given'})"


def _alternatives(others: WouldFit) -> Iterator[str]:
    if others.batch:
        yield f"--batch {others.batch} at most"
    if others.context_tokens:
        yield f"--context {others.context_tokens} at most"
    if others.split:
        tensor, stages = others.split
        flags = f"--tensor-parallel {tensor}" + f" --pipeline-parallel {stages}" * (stages > 1)
        yield f"{tensor * stages} of these devices, with {flags}"
    if others.weight_bits:
        yield f"a checkpoint with {others.weight_bits}-bit weights"
    if others.devices:
        yield f"a larger device, such as {' or '.join(others.devices)}"


def _ways_to_fit(result: Oversized) -> Block:
    if result.memory.would_fit and (others := list(_alternatives(result.memory.would_fit))):
        title = f"Each of these would fit, with {1 - USABLE_SHARE:.0%} left for the engine"
        return Section(title, [Items([("", other) for other in others])])
    return Text("No single change of the parallelism, batch or context makes it fit.")


def _bounds(result: Roofline) -> Iterator[str]:
    peaks, step = result.peaks, result.step
    devices = step.tensor_parallel * step.pipeline_parallel
    origin = "; ".join(filter(None, (peaks.device, _ORIGINS[peaks.bandwidth_source])))
    rate = f"{_figure(peaks.bandwidth_gbs)} GB/s ({origin})"
    yield f"Memory: {_figure(result.memory_ms)} ms at {rate}."
    if result.compute_ms and peaks.tflops and peaks.tflops_source:
        rate = f"{_figure(peaks.tflops)} TFLOP/s ({_ORIGINS[peaks.tflops_source]})"
        yield f"Compute: {_figure(result.compute_ms)} ms at {rate}."
    else:
        yield (
            f"Compute: bounds it instead below {_figure(result.balance_tflops)} TFLOP/s. "
            "Give --tflops or --device to tell."
        )
    if result.realistic_basis:
        short = " With experts, expect a longer step." * bool(result.experts)
        yield _basis(result.realistic_basis, devices) + short
    yield f"It holds {_footprint(result)}."
    if result.kv_room:
        yield _room(result, result.kv_room)
    if (least := result.least_devices) and least < devices:
        yield f"It would fit {least} of these devices."
    if step.tensor_parallel > 1:
        yield f"{step.tensor_parallel} devices share the step. Their communication is not counted."
    if step.pipeline_parallel > 1:
        yield (
            f"The {step.pipeline_parallel} stages run in sequence, so a step is no shorter, but as "
            "many batches can be under way at once."
        )
    if result.experts and step.tokens > 1:
        yield "Routing is taken to be even. Tokens that agree on experts read fewer."


def _scaled(value: float, unit: str) -> str:
    factor, prefix = next((pair for pair in _PREFIXES if value >= pair[0]), (1, ""))
    return f"{_figure(value / factor)} {prefix}{unit}"


def _gib(size: int) -> str:
    return f"{_figure(size / 2**30)} GiB" if size >= 2**28 else f"{_figure(size / 2**20)} MiB"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
