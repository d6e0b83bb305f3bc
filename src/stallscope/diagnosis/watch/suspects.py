"""What each cause cost in one segment, and what its fix would save there."""

from collections.abc import Iterator
from dataclasses import dataclass

from stallscope.causes.host.charges import host_charges
from stallscope.causes.host.scene import Charge, HostScene
from stallscope.diagnosis.findings import duration
from stallscope.engines.engine import Advice, Signal
from stallscope.run.probe_tables import PauseKind, Step
from stallscope.run.reader import Run
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.gauges.waits import Waits
from stallscope.timeline.sources.gauges import Stretch
from stallscope.timeline.state import Activity
from stallscope.timeline.steps.culprits import longest_pauses
from stallscope.whatif.totals import with_room_s

# What one more stream adds to a step, as a share of a step of one: likely, most and least.
_SLOPE_ON_GPU = (0.05, 0.25, 0.0)
_SLOPE_ON_CPU = (0.6, 1.0, 0.0)
_SLOPE_UNSEEN = (0.3, 1.0, 0.0)


@dataclass(frozen=True)
class Sitting:
    """One segment, as the causes see it."""

    run: Run
    metrics: Metrics
    stretch: Stretch
    waits: Waits
    advice: Advice


@dataclass(frozen=True)
class Crowding:
    """A cause among the requests. `saved_s` is the likely saving, the least and the most."""

    cause: str
    lost_s: float
    saved_s: tuple[float, ...]
    evidence: str
    advice: str
    # A slowed engine can bring it about.
    is_queue: bool = True


def engine_charges(sitting: Sitting) -> list[Charge]:
    """Whatever stopped or slowed the engine itself, and with it every request."""
    run, stretch = sitting.run, sitting.stretch
    charges = list(_python_pauses(sitting)) if len(run.tables[Step]) else []
    if host := stretch.host:
        scene = HostScene(run, host, stretch.edges, stretch.busy_s, stretch.lost, sitting.advice)
        return [*host_charges(scene), *charges]
    if Activity.PAUSED in stretch.lost and stretch.lost[Activity.PAUSED].any():
        evidence = "Its threads were stopped or frozen, and moved no counter."
        advice = "Find what sends it SIGSTOP, traces it, or freezes its cgroup."
        charges.append(Charge("process-paused", Activity.PAUSED, evidence, advice, None))
    return charges


def crowdings(sitting: Sitting) -> Iterator[Crowding]:
    if sitting.stretch.presence:
        yield _queueing(sitting)
    if sitting.metrics.series.keys() & {Signal.PREEMPTIONS, Signal.KV_USAGE}:
        yield _kv_preemption(sitting)
    if sitting.stretch.pace:
        yield _prefill_interference(sitting, sitting.stretch.pace.long_tokens)


def _queueing(sitting: Sitting) -> Crowding:
    stretch, waits = sitting.stretch, sitting.waits
    source = "its own setting" if sitting.run.manifest.server.slots else "the most that was seen"
    mean = ratio((stretch.waiting * stretch.busy_s).sum(), stretch.busy_s.sum())
    advice = f"To start requests sooner, {sitting.advice.more_slots}."
    if stretch.host and not stretch.host.uses_accelerator:
        advice += " A CPU gains little from larger batches: to finish them sooner, add a replica."
    elif not stretch.host:
        advice += " But first watch on its host: an engine that is slowed there has a queue too."
    return Crowding(
        "queueing",
        float(waits.slot_s.sum()),
        _with_room_s(stretch, waits.slot_s),
        f"The server runs {waits.slots} request(s) at a time ({source}). While it was busy, "
        f"{mean:.1f} more waited on average, and {stretch.waiting.max():.0f} at most.",
        advice,
    )


def _kv_preemption(sitting: Sitting) -> Crowding:
    return Crowding(
        "kv-preemption",
        float(sitting.waits.kv_s.sum()),
        _with_room_s(sitting.stretch, sitting.waits.kv_s),
        "Requests waited while the KV cache was full, and the engine preempted one "
        f"{sitting.metrics.gained(Signal.PREEMPTIONS):.0f} time(s).",
        f"Give the cache more room: {sitting.advice.more_kv}. More slots will not help.",
    )


def _prefill_interference(sitting: Sitting, tokens: float) -> Crowding:
    stretch, waits = sitting.stretch, sitting.waits
    lost_s = float((waits.streams_s + waits.behind_prompts_s).sum())
    share = float(ratio(lost_s, (stretch.held * stretch.busy_s).sum()))
    reading_s = float(stretch.lost[Activity.LONG_PREFILL].sum())
    return Crowding(
        "prefill-interference",
        lost_s,
        # Only stalls are counted, so the gain may be as large again.
        (lost_s, lost_s * 0.7, lost_s * (2 - share)),
        f"The engine fell {duration(reading_s)} behind its pace while it read {tokens:,.0f} tokens "
        "of long prompts, and other requests waited for that.",
        "Send the requests with long prompts to another replica or a prefill instance; the "
        "prediction is for that. To only shorten each stall, "
        f"{sitting.advice.smaller_prefill_steps}.",
        is_queue=False,
    )


def _with_room_s(stretch: Stretch, waited_s: Floats) -> tuple[float, ...]:
    """A watch cannot try a larger batch, so its cost is assumed."""
    host = stretch.host
    slopes = (
        _SLOPE_UNSEEN if not host else _SLOPE_ON_GPU if host.uses_accelerator else _SLOPE_ON_CPU
    )
    return tuple(with_room_s(stretch, waited_s, slope) for slope in slopes)


def _python_pauses(sitting: Sitting) -> Iterator[Charge]:
    collect = (
        "Find what keeps so many Python objects alive there. Call gc.freeze() once it is filled, "
        "or raise gc.set_threshold."
    )
    warm = (
        "Warm the server with every kind of request and batch size before it takes traffic, and "
        f"{sitting.advice.keep_compile_cache}."
    )
    for cause, activity, kind, what, advice in (
        ("gc-pause", Activity.GC, PauseKind.GC, "Garbage collection", collect),
        ("jit-compile", Activity.COMPILING, PauseKind.COMPILE, "Compiling", warm),
    ):
        pauses = longest_pauses(sitting.run, kind, 0, sitting.stretch.edges[-1])
        listed = "; ".join(f"{name}, {n} time(s), {duration(s)}" for name, n, s in pauses[:3])
        culprit = pauses[0][0] if pauses else None
        yield Charge(
            cause, activity, f"{what} stopped the server: {listed}.", advice, None, culprit
        )
