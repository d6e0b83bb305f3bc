"""From the numbers of saved files to a result."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.causes.base.evidence import SavedEvidence
from stallscope.causes.base.registry import detect_all
from stallscope.diagnosis.accounts import Account, SumsModel
from stallscope.diagnosis.fleet.totals import list_engines
from stallscope.diagnosis.rank import Ranking, rank, ruled_out_by_all
from stallscope.diagnosis.results import Diagnosis, findings_of
from stallscope.diagnosis.saved import caveats, conclusion
from stallscope.diagnosis.startup.analysis import judge_startup, slow_settings
from stallscope.diagnosis.verdict import Timing, conclude
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.errors import InputError
from stallscope.run.manifest import Ending
from stallscope.run.saved import SavedManifest
from stallscope.signals.cache import counted_cache
from stallscope.signals.pages.window import Window, open_window
from stallscope.signals.series import NOTHING
from stallscope.timeline.budget import Phase, add_budgets, add_lines, share_in
from stallscope.timeline.replicas.data_parallel import EngineTotals
from stallscope.timeline.sources.counters import CounterTimeline, counter_timelines
from stallscope.timeline.state import State
from stallscope.whatif.counters import counter_savings
from stallscope.whatif.gains import Savings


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
    timelines = counter_timelines(window) if window else []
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
        prefix_cache=counted_cache("unknown", window or EngineTotals()),
        timestamps="engine",
        engine_histograms=window.histograms() if window else {},
        warnings=(
            *(caveats.window_warnings(window) if window else ()),
            *(caveats.log_warnings(log) if log else ()),
        ),
        verdict="",
        not_seen=tuple(caveats.not_seen(window, log, timelines)),
        startup=judge_startup(log),
    )
    timing: Timing | str = conclusion.of_no_request(window) if window else ""
    if window and timelines:
        result, timing = _with_pages(result, window, timelines)
    elif log and not window:
        timed = log.timings
        phases = {Phase.PREFILL: timed.prefill_s, Phase.DECODE: timed.decode_s} if timed else {}
        budget = add_lines((phase, State.COMPUTING, s) for phase, s in phases.items())
        result, timing = replace(result, budget=budget), conclusion.of_log(log)
    failures, failing = conclusion.failures(window, log)
    assessment, verdict = conclude(timing, failures, failing=failing)
    verdict += conclusion.of_the_start(result.startup, log)
    return replace(result, assessment=assessment, verdict=verdict)


def _with_pages(
    result: Diagnosis, window: Window, timelines: Sequence[CounterTimeline]
) -> tuple[Diagnosis, Timing]:
    """Each engine is ranked on its own, and its findings are weighed by its time."""
    advice, settings = engine_named(result.engine).advice, slow_settings(result.startup)
    own = [_rank_engine(SavedEvidence(timeline, advice, settings)) for timeline in timelines]
    causes = {
        t.engine or "": tuple(c.cause for c in r.confirmed)
        for t, r in zip(timelines, own, strict=True)
    }
    ranking = own[0] if timelines[0].engine is None else _rank_engines(timelines, own)
    findings = tuple(
        replace(f, replica=on[0] or None)
        if len(on := [e for e in causes if f.cause in causes[e]]) == 1
        else f
        for f in findings_of(ranking)
    )
    budget = add_budgets(*(timeline.budget for timeline in timelines))
    losses = caveats.unexplained_losses(timelines)
    undecided = (f"{one.cause}: {one.undecided}" for each in own for one in each.undecided)
    busiest = max(zip(timelines, own, strict=True), key=lambda pair: pair[0].queue_s)[1]
    result = replace(
        result,
        budget=budget,
        findings=findings,
        ruled_out=tuple(ruled_out_by_all(own, busiest)),
        warnings=(*result.warnings, *(loss.sentence for loss in losses)),
        not_seen=(*undecided, *result.not_seen),
        unexplained_share=share_in(budget, State.UNEXPLAINED),
        joint_speedup=ranking.joint_speedup,
        replicas=tuple(
            list_engines({label: _totals(one) for label, one in window.engines.items()}, causes)
        ),
    )
    return result, conclusion.of_requests(timelines, ranking, losses)


def _rank_engine(seen: SavedEvidence) -> Ranking:
    timeline, candidates = seen.timeline, []
    for found in detect_all(seen):
        savings = counter_savings(timeline, found.scenario.removed)
        candidates.append(dataclasses.replace(found, savings=savings, assumed=savings.assumed))
    return rank(candidates, SumsModel(timeline.total_s, first_token_s=timeline.first_token_s))


def _rank_engines(timelines: Sequence[CounterTimeline], own: Sequence[Ranking]) -> Ranking:
    accounts: dict[str, Account] = defaultdict(Account)
    counts = Counter(found.cause for ranking in own for found in ranking.confirmed)
    for timeline, ranking in zip(timelines, own, strict=True):
        for found in ranking.confirmed:
            shows = (
                f" It shows on {counts[found.cause]} of the {len(own)} engines that "
                "finished requests."
            )
            evidence = f"On {timeline.engine}: {found.evidence}{shows * (len(own) > 1)}"
            accounts[found.cause].add(
                dataclasses.replace(found, evidence=evidence), found.savings or Savings(NOTHING)
            )
    # An engine that had next to no requests says little of the server.
    candidates = [
        dataclasses.replace(account.candidate(cause), least_share=NOTICEABLE_SHARE / len(own))
        for cause, account in accounts.items()
    ]
    total_s = sum(timeline.total_s for timeline in timelines)
    first_token_s = sum(timeline.first_token_s for timeline in timelines)
    return rank(candidates, SumsModel(total_s, first_token_s=first_token_s))


def _totals(window: Window) -> EngineTotals:
    peaks = {Signal.WAITING.value: max(window.levels(Signal.WAITING))}
    # Pages that were saved at rest say nothing of the cache under load.
    if usage := max(window.levels(Signal.KV_USAGE)):
        peaks[Signal.KV_USAGE.value] = usage
    return EngineTotals({Signal.PREEMPTIONS.value: 0.0} | window.gains, peaks)
