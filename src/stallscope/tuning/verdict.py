"""From measurements to a table and a result."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import geometric_mean

from msgspec.structs import replace

from stallscope.comparison.results import Verdict
from stallscope.run.tuning import Config, Range, Table, TuningManifest, range_at
from stallscope.tuning.configs import Key, key_of, tile_for
from stallscope.tuning.dense import for_experts, matrices_in
from stallscope.tuning.families import family_named
from stallscope.tuning.families.family import Family
from stallscope.tuning.heat_maps import heat_map
from stallscope.tuning.journal import Journal, Timings
from stallscope.tuning.layer_timing import gain_of, layer_times
from stallscope.tuning.ranges import (
    DEFAULT,
    TOLERANCE,
    Times,
    choose,
    cliffs_of,
    combined,
    ranges_of,
)
from stallscope.tuning.results import Backend, HeatMap, SizeResult, Skipped, Tuning, Validation
from stallscope.units import counted

COMPLETE, OUT_OF_TIME = "complete", "out-of-time"


def table_of(journal: Journal, family: Family) -> tuple[Range, ...]:
    """A size whose timing broke off stays with the default, so that no range runs across it."""
    times = {tokens: {DEFAULT: 1.0} for tokens in journal.sizes}
    times |= layer_times(journal.layer_timings, wins_only=True)
    experts = ranges_of(times, choose(times), lambda key: family.most_tokens(dict(key)))
    dense = (layer_times(timings, wins_only=True) for timings in journal.dense.values())
    return combined([experts, *(ranges_of(own, choose(own)) for own in dense)])


def judge_sweep(times_us: Times, warnings: Sequence[str]) -> Tuning:
    chosen = choose(times_us)
    table = ranges_of(times_us, chosen)
    return Tuning(
        run=None,
        verdict=f"With {counted(len(table), 'range')}, the table stays within {TOLERANCE:.0%} of "
        f"the best at {counted(len(chosen), 'measured size')}.",
        table=table,
        beyond=_beyond(table),
        sizes=tuple(_size(tokens, times_us, key) for tokens, key in chosen.items()),
        cliffs=cliffs_of(times_us, chosen),
        heat_maps=(heat_map("", times_us, {}, {}),),
        tried=sum(map(len, times_us.values())),
        warnings=tuple(warnings),
    )


def judge_search(
    name: str,
    manifest: TuningManifest,
    journal: Journal,
    table: Table,
    validation: Validation | None,
) -> Tuning:
    times = layer_times(journal.layer_timings, wins_only=False)
    chosen = _chosen(times, table, for_experts)
    floors_us = {tokens: sum(size.floors_us.values()) for tokens, size in journal.sizes.items()}
    sizes = _measured(journal.layer_timings, chosen, floors_us)
    complete = manifest.ending == COMPLETE
    return Tuning(
        run=name,
        verdict=" ".join(_sentences(manifest, table, sizes, validation)),
        table=table.table,
        beyond=_beyond(table.table),
        target=table.target,
        sizes=sizes,
        dense={name: _dense(name, own, table) for name, own in journal.dense.items()},
        cliffs=cliffs_of(times, chosen),
        heat_maps=tuple(_heat_maps(journal)),
        tried=sum(map(len, journal.screenings.values())),
        skipped=tuple(
            Skipped(one.tokens, one.config, one.fault, one.detail)
            for one in journal.faults()
            if one.fault
        ),
        extra_bytes_per_layer=family_named(table.target.kernel).extra_bytes(table),
        seconds=manifest.seconds if manifest.tokens else None,
        complete=complete,
        validation=validation,
        gpus=manifest.gpus if manifest.tokens else None,
        warnings=("The search was cut short; the same command goes on.",) * (not complete)
        + manifest.notes,
    )


def _size(tokens: int, times: Times, key: Key) -> SizeResult:
    own = times[tokens]
    default_us = own.get(DEFAULT)
    return SizeResult(
        tokens=tokens,
        us=own[key],
        best_us=min(own.values()),
        default_us=default_us,
        speedup=default_us and default_us / own[key],
    )


def _chosen(times: Times, table: Table, own: Callable[[Config | None], Config]) -> dict[int, Key]:
    spans = {tokens: range_at(table.table, tokens) for tokens in times}
    keys = {tokens: key_of(own(span.config if span else None)) for tokens, span in spans.items()}
    return {tokens: key for tokens, key in keys.items() if key in times[tokens]}


def _dense(name: str, timings: Timings, table: Table) -> tuple[SizeResult, ...]:
    def own(config: Config | None) -> Config:
        return {one.knob: warps for one, warps in matrices_in(config).items() if str(one) == name}

    return _measured(timings, _chosen(layer_times(timings, wins_only=False), table, own), {})


def _measured(
    timings: Timings, chosen: Mapping[int, Key], floors_us: Mapping[int, float]
) -> tuple[SizeResult, ...]:
    times, sizes = layer_times(timings, wins_only=False), []
    for tokens, key in chosen.items():
        timing, size = timings[tokens][key], _size(tokens, times, key)
        gain, floor_us = gain_of(timing), floors_us.get(tokens)
        sizes.append(
            replace(size, floor_us=floor_us, low=gain.low, high=gain.high, error=timing.error)
        )
    return tuple(sizes)


def _heat_maps(journal: Journal) -> Iterator[HeatMap]:
    for part in dict.fromkeys(part for _, part in journal.screenings):
        ranked = {n: timed for n in journal.sizes if (timed := journal.ranked(n, part))}
        times = {n: {key_of(tile_for(part, c)): us for us, c in own} for n, own in ranked.items()}
        sizes = [journal.sizes[tokens] for tokens in times]
        if sizes:
            defaults = {size.tokens: size.defaults.get(part, {}) for size in sizes}
            floors_us = {size.tokens: size.floors_us.get(part, 0.0) for size in sizes}
            yield heat_map(part, times, defaults, floors_us)


def _sentences(
    manifest: TuningManifest,
    table: Table,
    sizes: Sequence[SizeResult],
    validation: Validation | None,
) -> Iterator[str]:
    kernel = table.target.kernel
    gains = sorted((s.speedup, s.tokens) for s in sizes if s.speedup and s.speedup > 1)
    if validation and validation.failures:
        yield validation.failures
    if validation and validation.cuts:
        left = f"cut back to {', '.join(map(str, table.tuned))}" if table.tuned else "withdrawn"
        yield f"The table is {left}: {validation.cuts[0].reason}."
    elif gains:
        speedup, tokens = gains[-1]
        yield (
            f"Tuned, {kernel} makes a layer up to {speedup:.2f}x as fast, at "
            f"{counted(tokens, 'token')}, and gains at {len(gains)} of {len(sizes)} sizes."
        )
    elif not table.tuned and manifest.ending == COMPLETE and 0 < len(manifest.tokens) <= len(sizes):
        yield (
            f"There is nothing to gain: at every size, the default of {kernel} is within "
            f"{TOLERANCE:.0%} of the best that was found."
        )
    elif not table.tuned:
        yield f"No gain for {kernel} was found so far."
    if table.tuned:
        yield _in_the_server(validation)
    if validation and validation.backends:
        yield _of_backends(validation.backends)


def _in_the_server(validation: Validation | None) -> str:
    if not validation:
        return "No server has tried it yet."
    if validation.error:
        return "It could not be validated."
    decodes = [load for load in validation.loads if load.metric == "tpot_ms"]
    faster = [load for load in decodes if load.verdict is Verdict.FASTER]
    if not (faster and (ratio := faster[0].ratio)):
        return "The server shows no gain in TPOT."
    return (
        f"The server's TPOT falls at {len(faster)} of {len(decodes)} loads, with {faster[0].load} "
        f"by {1 - ratio.ratio:.1%} ({1 - (ratio.high or 1):.1%} to {1 - (ratio.low or 0):.1%})."
    )


def _of_backends(backends: Sequence[Backend]) -> str:
    def ratios(backend: Backend) -> list[float]:
        return [load.ratio.ratio for load in backend.loads if load.ratio]

    if not (ran := [one for one in backends if ratios(one) and not one.error]):
        return "No other back end both ran and gave the same answers."
    best = min(ran, key=lambda one: geometric_mean(ratios(one)))
    verdicts = Counter(load.verdict for load in best.loads)
    return (
        f"The best other back end is `{best.flag}`: it is faster than the table's server at "
        f"{verdicts[Verdict.FASTER]} of {len(best.loads)} loads, and slower at "
        f"{verdicts[Verdict.SLOWER]}."
    )


def _beyond(table: Sequence[Range]) -> str:
    first, last = (table[0].min_tokens, table[-1].max_tokens) if table else (1, None)
    sides = [f"below {first} tokens"] * (first > 1)
    sides += [f"above {counted(last, 'token')}"] if last else []
    if not sides:
        return "The engine keeps its default wherever the table has no configuration."
    return f"Beyond the measured sizes, {' and '.join(sides)}, the engine keeps its default."
