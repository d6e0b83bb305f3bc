"""From the numbers of saved files to a result."""

from collections.abc import Sequence

from msgspec.structs import replace

from stallscope.diagnosis.fleet.results import ReplicaResult
from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.saved import caveats, conclusion
from stallscope.diagnosis.saved.ranking import Ranking, rank
from stallscope.diagnosis.startup.analysis import judge_startup
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title
from stallscope.errors import InputError
from stallscope.run.manifest import Ending
from stallscope.run.saved import SavedManifest
from stallscope.run.startup import LogFacts
from stallscope.signals.cache import PrefixCache
from stallscope.signals.pages.buckets import histograms
from stallscope.signals.pages.window import Window, open_window
from stallscope.timeline.budget import BudgetLine, Phase, State
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.sources.counters import Inquiry, draw_up, open_inquiries

_MOST_COUNT = 2**63 - 1


def judge_saved(manifest: SavedManifest, name: str) -> Diagnosis:
    """`name` is what the result calls the run."""
    window, log = open_window(manifest.pages) if manifest.pages else None, manifest.log
    engines = [part.engine for part in (*manifest.pages, log) if part]
    if len(set(engines)) != 1:
        raise InputError(
            f"the files are of different servers: {' and '.join(dict.fromkeys(engines))}"
            if engines
            else f"{name} has neither a page nor a log"
        )
    inquiries = open_inquiries(window, engine_named(engines[0]).advice) if window else []
    result = Diagnosis(
        run=name,
        url="",
        engine=engines[0],
        model=", ".join(window.pages[-1].models) if window else "",
        ending=Ending.COMPLETE,
        cut_short=False,
        error=None,
        stages=(),
        slo=None,
        prefix_cache=_prefix_cache(window),
        timestamps="engine",
        engine_histograms=histograms(window) if window else {},
        warnings=(
            *(caveats.window_warnings(window) if window else ()),
            *(caveats.log_warnings(log) if log else ()),
        ),
        verdict="",
        not_seen=tuple(caveats.not_seen(window, log, inquiries)),
        startup=judge_startup(log),
    )
    if window:
        result = _with_pages(result, window, inquiries)
    elif log:
        result = _with_log(result, log)
    assessment, verdict = conclusion.with_failures((result.assessment, result.verdict), window, log)
    verdict += conclusion.of_the_start(result.startup, log)
    return replace(result, assessment=assessment, verdict=verdict)


def _with_pages(result: Diagnosis, window: Window, inquiries: Sequence[Inquiry]) -> Diagnosis:
    if not inquiries:
        assessment, verdict = conclusion.of_no_request(window)
        return replace(result, assessment=assessment, verdict=verdict)
    budget, ranking = draw_up(inquiries), rank(inquiries)
    losses = caveats.nameless_losses(inquiries)
    unexplained_s = sum(line.seconds for line in budget if line.state is State.UNEXPLAINED)
    assessment, verdict = conclusion.of_requests(inquiries, ranking.findings, losses)
    return replace(
        result,
        assessment=assessment,
        verdict=verdict,
        budget=budget,
        findings=ranking.findings,
        ruled_out=ranking.ruled_out,
        warnings=(*result.warnings, *(loss.sentence for loss in losses)),
        not_seen=(*ranking.undecided, *result.not_seen),
        unexplained_share=unexplained_s / sum(inquiry.total_s for inquiry in inquiries),
        joint_speedup=ranking.joint_speedup,
        replicas=_engines(window, inquiries, ranking),
    )


def _with_log(result: Diagnosis, log: LogFacts) -> Diagnosis:
    assessment, verdict = conclusion.of_log(log)
    timings = log.timings
    phases = {Phase.PREFILL: timings.prefill_s, Phase.DECODE: timings.decode_s} if timings else {}
    budget = tuple(BudgetLine(phase, State.COMPUTING, s) for phase, s in phases.items() if s > 0)
    return replace(result, assessment=assessment, verdict=verdict, budget=budget)


def _engines(
    window: Window, inquiries: Sequence[Inquiry], ranking: Ranking
) -> tuple[ReplicaResult, ...]:
    """An engine that does not time its requests has only the count of those that it queued."""
    causes = {i.engine: own for i, own in zip(inquiries, ranking.causes, strict=True)}
    counts = {
        label: finished(own) or own.gained(f"{Signal.QUEUE_S}.count")
        for label, own in window.engines.items()
    }
    return tuple(
        ReplicaResult(
            name=engine_title(label),
            host="",
            requests=_whole(counts[label]),
            request_share=counts[label] / max(sum(counts.values()), 1),
            time_share=_share(own, window, f"{Signal.E2E_S}.sum"),
            ttft_ms=_mean_ms(own, Signal.TTFT_S),
            tpot_ms=_mean_ms(own, Signal.TOKEN_GAP_S),
            e2e_ms=_mean_ms(own, Signal.E2E_S),
            step_slowness=None,
            causes=causes.get(engine_title(label), ()),
            ranks=(),
            # Pages that were saved at rest say nothing of the cache under load.
            kv_usage=max(own.levels(Signal.KV_USAGE)) or None,
            waiting=_whole(max(own.levels(Signal.WAITING))),
            preemptions=_whole(own.gained(Signal.PREEMPTIONS)),
        )
        for label, own in window.engines.items()
    )


def _whole(count: float) -> int:
    return min(round(count), _MOST_COUNT)


def _share(part: Window, whole: Window, name: str) -> float:
    return part.gained(name) / whole.gained(name) if whole.gained(name) else 0.0


def _mean_ms(window: Window, histogram: Signal) -> float | None:
    mean_s = window.mean(histogram)
    return None if mean_s is None else 1000 * mean_s


def _prefix_cache(window: Window | None) -> PrefixCache:
    if window and (queried := window.gained(Signal.CACHE_QUERY_TOKENS)):
        hit_share = min(window.gained(Signal.CACHE_HIT_TOKENS) / queried, 1)
        return PrefixCache("unknown", hit_share, "metrics", None)
    return PrefixCache("unknown", None, None, None)
