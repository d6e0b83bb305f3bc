"""What a reader must know before trusting a watch: warnings, and what was not seen."""

from collections.abc import Iterator

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.causes.base.cause import Source
from stallscope.causes.base.evidence import AffinityEvidence
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.rank import Ranking
from stallscope.diagnosis.watch.results import Coverage
from stallscope.diagnosis.watch.totals import SEVERAL_RESETS, WatchTotals
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.run.manifest import Ending
from stallscope.run.watch import WatchManifest
from stallscope.timeline.gauges.concurrency import SILENCE_S
from stallscope.timeline.gauges.pace import STEP_COUNTERS
from stallscope.timeline.gauges.timeline import Basis
from stallscope.timeline.state import State
from stallscope.timeline.stepcost import cheapest_step_tokens
from stallscope.units import counted
from stallscope.whatif.scenario import together

_ENDINGS = {
    Ending.INTERRUPTED: "The watch was interrupted before --duration was over.",
    Ending.RECORDER_GONE: "The watch is still running, or its recorder was killed.",
    Ending.WRITE_FAILED: "The watch ended because its run could not be written.",
    Ending.SERVER_GONE: "The server was not answering when the watch ended.",
}
# Restarts do not come this often; a balancer that takes turns among replicas does.
_RESETS_PER_S = 0.05
_HEAVY_STEPS = 1.5
_PRICE = "`stallscope diagnose` can say what that costs."


def has_mixed_replicas(totals: WatchTotals) -> bool:
    return totals.resets >= max(SEVERAL_RESETS, _RESETS_PER_S * totals.watched_s)


def untimed(totals: WatchTotals, ranking: Ranking) -> Iterator[str]:
    """What may well cost time, though a watch cannot say how much."""
    found = together(one.scenario for one in ranking.confirmed).removed
    for seconds, what in (
        (
            totals.gpu_shared_s * (State.GPU_SHARED not in found),
            f"{totals.gpu_neighbour} also used the GPU",
        ),
        (totals.gpu_slowed_s, "The GPU's clock was held down"),
    ):
        if seconds > NOTICEABLE_SHARE * totals.busy_s:
            yield f"{what} in {seconds / totals.busy_s:.0%} of the busy time. {_PRICE}"
    gains, on_cpu = totals.gains, bool(totals.host_busy_s and not totals.accelerated)
    steps = max(gains.get(name, 0.0) for name in STEP_COUNTERS)
    tokens = gains.get(Signal.PROMPT_TOKENS, gains.get(Signal.COMPUTED_PROMPT_TOKENS, 0.0))
    tokens -= gains.get(Signal.CACHED_PROMPT_TOKENS, 0.0)
    if (
        steps
        and State.LONG_PREFILL not in found
        and tokens > _HEAVY_STEPS * cheapest_step_tokens(on_cpu=on_cpu).value * steps
    ):
        yield f"A step held {tokens / steps:,.0f} prompt tokens on average. {_PRICE}"


def warnings(manifest: WatchManifest, totals: WatchTotals, coverage: Coverage) -> Iterator[str]:
    if manifest.ending in _ENDINGS:
        yield _ENDINGS[manifest.ending]
    if totals.restarts:
        yield (
            f"The server went away and came back {counted(totals.restarts, 'time')}. It was "
            f"unreachable for {coverage.unreachable_s:.1f} s, which is in no figure."
        )
    if totals.silent_s > SILENCE_S:
        yield (
            f"For {totals.silent_s:.1f} s the server seemed idle but did not answer /metrics. "
            "Requests that came then may have waited unseen."
        )
    if has_mixed_replicas(totals):
        yield (
            f"The counters fell {totals.resets} times, so /metrics seems to answer for several "
            "replicas in turn, and nothing is drawn from it. Name each replica with --metrics."
        )
    elif totals.resets:
        yield (
            f"The counters were reset {counted(totals.resets, 'time')}, and were counted on from "
            "zero."
        )
    if totals.unreadable:
        yield f"Left out: {counted(totals.unreadable, 'segment')} that could not be read."
    if totals.ungauged and totals.basis is Basis.REQUESTS:
        yield (
            f"In {counted(totals.ungauged, 'segment')} without usable metrics, one request at a "
            "time is counted."
        )
    if totals.damaged:
        yield (
            f"In {counted(totals.damaged, 'segment')}, a table was cut or changed after it was "
            "written."
        )


def not_seen(manifest: WatchManifest, totals: WatchTotals, basis: Basis) -> Iterator[str]:
    yield from (f"{signal} ({why})" for signal, why in totals.not_seen.items())
    if basis is Basis.JOB:
        yield "the job's progress (a job has no requests; `stallscope trace` reads its profile)"
        return
    yield (
        "the clients, the network, any proxy, and failures that the engine does not count (a watch "
        "sends nothing; run diagnose)"
    )
    if totals.host_busy_s < totals.busy_s / 2:
        yield (
            "the engine at work (no thread was seen doing it; run stallscope on its host, and pass "
            "its --pid if a proxy listens at the URL)"
        )
    if basis is Basis.REQUESTS and f"{Signal.E2E_S}.count" not in totals.gains:
        yield "each request's latency (this engine counts none, so their number is a lower bound)"
    if totals.busy_s and not totals.steps:
        unlock = engine_named(manifest.server.engine).advice.start_probe
        yield (
            "engine steps (counted twice a second at best, so shorter stalls pass as work; "
            f"{unlock or 'this engine has no probe'})"
        )
    unseen = ", ".join(
        cause.id
        for cause in CAUSES.values()
        if cause.needs is Source.LOAD or (totals.replicas and cause.looks_at(AffinityEvidence))
    )
    yield f"causes that take a load to find ({unseen}; run diagnose)"
