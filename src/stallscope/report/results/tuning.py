"""The document of `tune`."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stallscope.comparison.sentences import change
from stallscope.report.bars import intervals
from stallscope.report.document import Detail, Document, Section, Shade, Table, Text
from stallscope.run.tuning import Range
from stallscope.tuning.configs import tile_for
from stallscope.tuning.results import Backend, HeatMap, ServerLoad, SizeResult, Tuning, Validation
from stallscope.units import counted

# A tile that takes this many times the best has the faintest colour.
_FAINTEST = 2.0
_SHADES = 6
_LEGEND = (
    "Each figure is a tile's best time over the best at that size, and * marks the default's "
    "tile. A blank was not tried."
)


def document(result: Tuning) -> Document:
    sections = [_tuning_table(result)]
    if result.sizes:
        sections.append(
            Section("One layer, in microseconds", [_sizes(result.sizes), *_search(result)])
        )
    sections += [
        Section(f"The dense projection of {name}, in microseconds", [_sizes(sizes)])
        for name, sizes in result.dense.items()
        if sizes
    ]
    if result.validation:
        # What the server measured says more than the layer's own times.
        sections = [replace(one, detail=Detail.SUMMARY) for one in sections]
        sections += [_validation(result.validation), *map(_backend, result.validation.backends)]
    sections += [_heat_map(one, one is result.heat_maps[-1]) for one in result.heat_maps]
    return Document(
        headline=result.verdict,
        body=sections,
        next_steps=list(_usage(result)),
        warnings=result.warnings,
        run=result.run,
    )


def _heat_map(one: HeatMap, is_last: bool) -> Section:
    rows = [[(name, Shade()), *cells] for name, cells in _heat_rows(one)]
    table = Table(
        ("Tokens", *map(str, one.tokens)),
        [tuple(text for text, _ in row) for row in rows],
        shades=[[shade for _, shade in row] for row in rows],
    )
    detail = Detail.BRIEF if is_last else Detail.FULL
    legend = Text(_LEGEND, "quiet", detail=detail)
    title = f"Tiles{f' of {one.part}' * bool(one.part)}: {' x '.join(one.knobs) or 'none tried'}"
    return Section(title, [table, legend], detail=Detail.SUMMARY)


def _heat_rows(one: HeatMap) -> Iterator[tuple[str, list[tuple[str, Shade]]]]:
    columns = zip(*(row.us for row in one.rows), strict=True)
    best_us = [min(filter(None, column), default=1.0) for column in columns]
    for row in one.rows:
        places = zip(row.us, best_us, one.default_tiles, strict=True)
        yield row.tile, [_cell(us, best, default == row.tile) for us, best, default in places]
    for name, times in (("the default", one.default_us), ("the floor", one.floor_us)):
        if any(times):
            yield name, [_cell(us, best, False) for us, best in zip(times, best_us, strict=True)]
    yield "the best, in us", [(_us(us), Shade()) for us in best_us]


def _cell(us: float | None, best_us: float, is_default: bool) -> tuple[str, Shade]:
    if not us:
        return "", Shade()
    factor = us / best_us
    level = (
        min(int(math.sqrt(math.log(factor, _FAINTEST)) * _SHADES), _SHADES) if factor >= 1 else None
    )
    return f"{'*' * is_default}{factor:.2f}", Shade(level, is_default, f"{_us(us)} µs")


def _tuning_table(result: Tuning) -> Section:
    lines = [result.beyond]
    lines += [
        f"There is a cliff between {cliff.below_tokens} and {cliff.above_tokens} tokens: on the "
        f"wrong side of it, a tile takes {cliff.factor:.1f}x as long."
        for cliff in result.cliffs
    ]
    if extra := result.extra_bytes_per_layer:
        lines.append(
            f"The scales for these tiles take {extra / 2**20:.0f} MiB more in each layer; "
            "--keep-layout searches without a second copy of them."
        )
    title = "The table"
    if target := result.target:
        versions = ", ".join(map(" ".join, target.versions.items()))
        title += f", for {target.device} ({versions}; {target.shape})"
    return Section(title, [_ranges(result.table), *map(Text, lines)])


def _ranges(table: Sequence[Range]) -> Table:
    tiles = {}
    for one in table:
        config = one.config or {}
        parts = sorted({knob.partition(".")[0] for knob in config if "." in knob}, reverse=True)
        for part in parts or [""]:
            tiles[f"{one}{f', {part}' * bool(part)}{': default' * (not config)}"] = tile_for(
                part, config
            )
    knobs = list(dict.fromkeys(knob for tile in tiles.values() for knob in tile))
    rows = [(name, *(str(tile.get(knob, "")) for knob in knobs)) for name, tile in tiles.items()]
    return Table(("Range", *knobs), rows)


def _sizes(sizes: Sequence[SizeResult]) -> Table:
    columns = {
        "Tokens": [str(size.tokens) for size in sizes],
        "Default": [_us(size.default_us) for size in sizes],
        "Table": [_us(size.us) for size in sizes],
        "Best": [_us(size.best_us) for size in sizes],
        "Floor": [_us(size.floor_us) for size in sizes],
        "Speedup": list(map(_speedup, sizes)),
    }
    shown = {name: cells for name, cells in columns.items() if set(cells) != {"-"}}
    return Table(tuple(shown), list(zip(*shown.values(), strict=True)))


def _speedup(size: SizeResult) -> str:
    if not size.speedup or size.us == size.default_us:
        return "-"
    return f"{size.speedup:.2f}x" + (f" ({size.low:.2f} to {size.high:.2f})" if size.low else "")


def _search(result: Tuning) -> list[Text]:
    if result.seconds is None:
        return []
    faults = Counter(one.fault for one in result.skipped)
    skipped = "".join(f"; {count} {fault}" for fault, count in faults.items())
    return [Text(f"{result.tried} tiles were tried in {result.seconds:.0f} s{skipped}.")]


def _validation(found: Validation) -> Section:
    lines = [f"Not validated: {found.error}."] * bool(found.error)
    lines += [
        f"Back to the default for {Range(cut.min_tokens, cut.max_tokens, None)}: {cut.reason}."
        for cut in found.cuts
    ]
    if found.correctness:
        lines.append(f"Answers {found.correctness.status}: {found.correctness.reason}.")
    if memory := found.gpu_memory_bytes:
        lines.append(
            f"Peak GPU memory: {memory.a / 2**30:.2f} GiB, and {memory.b / 2**30:.2f} with it."
        )
    if found.kv_tokens:
        lines.append("The KV cache holds {:,} tokens, and {:,} with it.".format(*found.kv_tokens))
    if found.confirmed:
        lines.append(
            f"The table was followed by {counted(len(found.confirmed), 'launched kernel')}."
        )
    if found.untested:
        lines.append(
            f"No load's batch had {', '.join(found.untested)}; only the layer was timed there."
        )
    table = _loads(found.loads, "Without")
    lines.append(f"The experiment: {found.run}")
    return Section("The server without the table and with it, in ms", [table, *map(Text, lines)])


def _backend(found: Backend) -> Section:
    lines = [Text(f"Ruled out: {found.error}")] * bool(found.error)
    title = f"The table's server, and that with {found.flag}, in ms"
    return Section(title, [_loads(found.loads, "Table"), *lines])


def _loads(loads: Sequence[ServerLoad], first: str) -> Table:
    headings = ("Load", "Figure", first, "With", "Change", "Verdict")
    ratios = [load.ratio for load in loads]
    bars = intervals([(r.ratio, r.low, r.high) if r else None for r in ratios])
    order = sorted(range(len(loads)), key=lambda index: loads[index].verdict != "slower")
    rows = list(map(_load, loads))
    return Table(headings, rows, bars, "Faster, the same, slower", brief_rows=order)


def _load(load: ServerLoad) -> tuple[str, ...]:
    name, ratio = load.metric.removesuffix("_ms").upper(), load.ratio
    if not ratio:
        return load.load, name, "-", "-", "-", load.verdict
    return load.load, name, f"{ratio.a:.2f}", f"{ratio.b:.2f}", change(ratio), load.verdict


def _usage(result: Tuning) -> Iterator[Section]:
    if not (result.variables and result.run):
        return
    if not result.validation:
        line = f"stallscope tune validate {shlex.quote(result.run)} -- vllm serve ..."
        yield Section("To try it in a server", [Text(line, "command")])
    words = " ".join(f"{name}={shlex.quote(value)}" for name, value in result.variables.items())
    yield Section(
        "To use it, with stallscope installed beside vLLM",
        [Text(f"{words} vllm serve ...", "command")],
    )


def _us(us: float | None) -> str:
    return "-" if not us else f"{us:,.0f}" if us >= 1000 else f"{us:.1f}"
