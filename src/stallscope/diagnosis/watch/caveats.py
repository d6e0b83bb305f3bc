"""What a reader must know before trusting a watch: warnings, and what was not seen."""

from collections.abc import Iterator

from stallscope.diagnosis.rank import NOTICEABLE_SHARE
from stallscope.diagnosis.watch.results import Coverage
from stallscope.diagnosis.watch.totals import SEVERAL_RESETS, Ledger
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.run.manifest import Ending
from stallscope.run.watch import WatchManifest
from stallscope.timeline.budget import State
from stallscope.timeline.gauges.concurrency import SILENCE_S
from stallscope.timeline.gauges.pace import STEP_COUNTERS
from stallscope.timeline.sources.gauges import Basis
from stallscope.timeline.stepcost import cheapest_step_tokens

_NAMELESS = {
    State.UNEXPLAINED: "is unexplained: the engine stalled for a reason that was not seen",
    State.OWN_THREADS: "went to waiting for CPUs held by its own threads or the recorder",
    State.STOLEN: "was taken by the hypervisor",
}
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


def has_mixed_replicas(ledger: Ledger) -> bool:
    return ledger.resets >= max(SEVERAL_RESETS, _RESETS_PER_S * ledger.watched_s)


def nameless_share(ledger: Ledger) -> float:
    return sum(map(ledger.in_state, _NAMELESS)) / ledger.total_s


def nameless_losses(ledger: Ledger, basis: Basis) -> list[str]:
    shares = {state: ledger.in_state(state) / ledger.total_s for state in _NAMELESS}
    return [
        f"{shares[state]:.0%} of {basis} {_NAMELESS[state]}."
        for state in sorted(shares, key=lambda state: -shares[state])
        if shares[state] >= NOTICEABLE_SHARE
    ]


def unpriced(ledger: Ledger) -> Iterator[str]:
    """What may well cost time, though a watch cannot say how much."""
    for seconds, what in (
        (ledger.gpu_shared_s, f"{ledger.gpu_neighbour} also used the GPU"),
        (ledger.gpu_slowed_s, "The GPU's clock was held down"),
    ):
        if seconds > NOTICEABLE_SHARE * ledger.busy_s:
            yield f"{what} in {seconds / ledger.busy_s:.0%} of the busy time. {_PRICE}"
    gains, on_cpu = ledger.gains, bool(ledger.host_busy_s and not ledger.accelerated)
    steps = max(gains.get(name, 0.0) for name in STEP_COUNTERS)
    tokens = gains.get(Signal.PROMPT_TOKENS, gains.get(Signal.COMPUTED_PROMPT_TOKENS, 0.0))
    tokens -= gains.get(Signal.CACHED_PROMPT_TOKENS, 0.0)
    if steps and tokens > _HEAVY_STEPS * cheapest_step_tokens(on_cpu=on_cpu) * steps:
        yield f"A step read {tokens / steps:,.0f} prompt tokens on average. {_PRICE}"


def warnings(manifest: WatchManifest, ledger: Ledger, coverage: Coverage) -> Iterator[str]:
    if manifest.ending in _ENDINGS:
        yield _ENDINGS[manifest.ending]
    if ledger.restarts:
        yield (
            f"The server went away and came back {ledger.restarts} time(s). It was unreachable "
            f"for {coverage.unreachable_s:.1f} s, which is in no figure."
        )
    if ledger.silent_s > SILENCE_S:
        yield (
            f"For {ledger.silent_s:.1f} s the server seemed idle but did not answer /metrics. "
            "Requests that came then may have waited unseen."
        )
    if has_mixed_replicas(ledger):
        yield (
            f"The counters fell {ledger.resets} times, so /metrics seems to answer for several "
            "replicas in turn, and nothing is drawn from it. Name one replica with --metrics."
        )
    elif ledger.resets:
        yield f"The counters were reset {ledger.resets} time(s), and were counted on from zero."
    if ledger.unreadable:
        yield f"{ledger.unreadable} segment(s) could not be read, and are left out."
    if ledger.ungauged and ledger.basis is Basis.REQUESTS:
        yield f"{ledger.ungauged} segment(s) lack usable metrics, and count one request at a time."
    if ledger.damaged:
        yield f"In {ledger.damaged} segment(s), a table was cut or changed after it was written."


def not_seen(manifest: WatchManifest, ledger: Ledger, basis: Basis) -> Iterator[str]:
    yield from (f"{signal} ({why})" for signal, why in ledger.not_seen.items())
    if basis is Basis.JOB:
        yield "the job's progress (a job has no requests; `stallscope trace` reads its profile)"
        return
    yield (
        "the clients, the network, any proxy, and failures that the engine does not count (a watch "
        "sends nothing; run diagnose)"
    )
    if ledger.host_busy_s < ledger.busy_s / 2:
        yield (
            "the engine at work (no thread was seen doing it; run stallscope on its host, and pass "
            "its --pid if a proxy listens at the URL)"
        )
    if basis is Basis.REQUESTS and f"{Signal.E2E_S}.count" not in ledger.gains:
        yield "each request's latency (this engine counts none, so their number is a lower bound)"
    if ledger.busy_s and not ledger.steps:
        unlock = engine_named(manifest.server.engine).advice.start_probe
        yield (
            "engine steps (counted twice a second at best, so shorter stalls pass as work; "
            f"{unlock or 'this engine has no probe'})"
        )
    yield "causes that take a load to find, such as cache misses and sampling (run diagnose)"
