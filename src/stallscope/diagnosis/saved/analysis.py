"""From the numbers of saved files to a result."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.diagnosis.accounts import Account, SumsModel
from stallscope.diagnosis.rank import Ranking, rank, ruled_out_by_all
from stallscope.diagnosis.results import Diagnosis, Finding, findings_of
from stallscope.diagnosis.saved import caveats, conclusion
from stallscope.diagnosis.saved.parts import Part, rank_server
from stallscope.diagnosis.saved.replicas import list_replicas
from stallscope.diagnosis.saved.servers import SavedServer, servers_in
from stallscope.diagnosis.startup.analysis import judge_startup
from stallscope.diagnosis.verdict import Timing, conclude
from stallscope.errors import InputError
from stallscope.run.manifest import Ending
from stallscope.run.saved import SavedManifest
from stallscope.signals.cache import counted_cache
from stallscope.signals.series import NOTHING
from stallscope.timeline.budget import add_budgets, share_in
from stallscope.timeline.replicas.data_parallel import EngineTotals
from stallscope.timeline.state import State
from stallscope.whatif.gains import Savings


def judge_saved(manifest: SavedManifest, name: str) -> Diagnosis:
    """`name` is what the result calls the run."""
    if not (manifest.pages or manifest.every_log or manifest.benchmarks):
        raise InputError(f"{name} has neither a page nor a log")
    servers, results = servers_in(manifest), manifest.benchmarks
    alone = len(servers) == 1
    sources = [
        rank_server(one, [o for o in servers if o is not one], results if alone else ())
        for one in servers
    ]
    chosen = [own[0] if own else [] for own in sources]
    parts = [part for own in chosen for part in own]
    # A benchmark is of all replicas together, and counts only where they show nothing.
    if not alone and results and (whole := rank_server(SavedServer(), (), results)):
        sources.append(whole)
        parts = parts or whole[0]
    unused = [
        p for own in sources for source in own for p in source if all(p is not q for q in parts)
    ]
    detailed = servers[max(range(len(servers)), key=lambda n: _lost_s(chosen[n]))]
    window, log = detailed.window, detailed.log.facts if detailed.log else None
    result = Diagnosis(
        run=name,
        url="",
        engine=" and ".join(dict.fromkeys(one.engine for one in servers)),
        model=", ".join(dict.fromkeys(one.model for one in servers if one.model)),
        ending=Ending.COMPLETE,
        cut_short=False,
        error=None,
        stages=(),
        slo=None,
        prefix_cache=counted_cache("unknown", window or EngineTotals()),
        timestamps="engine",
        engine_histograms=window.histograms() if window else {},
        warnings=tuple(_named((one.name, caveats.warnings_of(one)) for one in servers)),
        verdict="",
        not_seen=tuple(caveats.not_seen(servers, parts)),
        startup=judge_startup(log),
        replicas=list_replicas(list(zip(servers, chosen, strict=True))),
        detailed_replica=detailed.name or None,
    )
    timing: Timing | str = conclusion.of_no_time(detailed)
    if parts:
        result, timing = _with_parts(result, parts, unused)
    failed = [(one.name, *conclusion.failures(one, results if alone else ())) for one in servers]
    failures = list(_named((whose, said) for whose, said, _ in failed))
    assessment, verdict = conclude(timing, failures, failing=any(one[2] for one in failed))
    verdict += conclusion.of_the_start(result.startup, log) * alone
    return replace(result, assessment=assessment, verdict=verdict)


def _lost_s(parts: Sequence[Part]) -> float:
    return sum(one.lost_s for part in parts for one in part.ranking.confirmed)


def _named(said: Iterable[tuple[str | None, Iterable[str]]]) -> Iterator[str]:
    """A sentence that holds for several is said once."""
    whose = defaultdict(list)
    for name, sentences in said:
        for sentence in sentences:
            whose[sentence].append(name or "")
    for sentence, names in whose.items():
        shown = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        yield f"{shown}: {sentence}" if all(names) else sentence


def _with_parts(
    result: Diagnosis, parts: Sequence[Part], unused: Sequence[Part]
) -> tuple[Diagnosis, Timing]:
    """Each part is ranked on its own, and its findings are weighed by its time."""
    own = [part.ranking for part in parts]
    ranking = _rank_together(parts) if parts[0].title else own[0]
    budget = add_budgets(*(part.timeline.budget for part in parts))
    losses = caveats.unexplained_losses(parts)
    undecided = (f"{one.cause}: {one.undecided}" for each in own for one in each.undecided)
    busiest = max(parts, key=lambda part: part.timeline.first_token_s)
    noticed = _named((part.replica, part.ranking.warnings) for part in parts)
    result = replace(
        result,
        budget=budget,
        floor=conclusion.floor_distance([*parts, *unused]),
        findings=tuple(_placed(one, parts, unused) for one in findings_of(ranking)),
        ruled_out=tuple(ruled_out_by_all(own, busiest.ranking)),
        warnings=(*result.warnings, *noticed, *(loss.sentence for loss in losses)),
        not_seen=(*dict.fromkeys(undecided), *result.not_seen),
        unexplained_share=share_in(budget, State.UNEXPLAINED),
        joint_speedup=ranking.joint_speedup,
    )
    return result, conclusion.of_parts(parts, unused, ranking, losses)


def _placed(finding: Finding, parts: Sequence[Part], unused: Sequence[Part]) -> Finding:
    def showing(among: Sequence[Part]) -> list[Part]:
        return [p for p in among if any(one.cause == finding.cause for one in p.ranking.confirmed)]

    on, also = showing(parts), dict.fromkeys(map(conclusion.source_of, showing(unused)))
    also.pop(conclusion.source_of(parts[0]), None)
    agreed = f" It shows in {' and '.join(also)} too." * bool(also)
    replica = on[0].replica if len(on) == 1 else None
    return replace(finding, replica=replica, evidence=finding.evidence + agreed)


def _rank_together(parts: Sequence[Part]) -> Ranking:
    accounts: dict[str, Account] = defaultdict(Account)
    counts = Counter(found.cause for part in parts for found in part.ranking.confirmed)
    for part in parts:
        for found in part.ranking.confirmed:
            among = "engines that served" if part.replica else "results"
            shows = f" It shows on {counts[found.cause]} of the {len(parts)} {among}."
            evidence = f"On {part.title}: {found.evidence}{shows * (len(parts) > 1)}"
            accounts[found.cause].add(
                dataclasses.replace(found, evidence=evidence), found.savings or Savings(NOTHING)
            )
    # An engine that had next to no requests says little of the server.
    candidates = [
        dataclasses.replace(account.candidate(cause), least_share=NOTICEABLE_SHARE / len(parts))
        for cause, account in accounts.items()
    ]
    total_s = sum(part.timeline.total_s for part in parts)
    firsts_s = [part.first_token_s for part in parts]
    first_token_s = None if None in firsts_s else sum(filter(None, firsts_s))
    return rank(candidates, SumsModel(total_s, first_token_s=first_token_s))
