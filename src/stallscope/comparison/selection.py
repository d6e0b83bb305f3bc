"""Which of an experiment's changes `--prove` keeps, and when it has seen enough."""

from collections.abc import Collection

from stallscope.comparison.experiment_results import Experiment, Status, VariantResult
from stallscope.comparison.results import Comparison, Verdict
from stallscope.comparison.sentences import change, percent
from stallscope.comparison.stages import judge
from stallscope.diagnosis.findings import Remedy
from stallscope.diagnosis.results import Diagnosis

# Restarts of one command never differed by this factor, so a larger gain needs only one round.
_RESTART_NOISE = 1.3
_MIN_USEFUL_SPEEDUP = 1.05
_SLO_SLACK = 0.1


def is_wanted(remedy: Remedy, diagnosis: Diagnosis) -> bool:
    """Shorter stalls cost some speed, so they are pursued only for an SLO that asks for them."""
    slo = diagnosis.slo
    return remedy.metric == "e2e_ms" or bool(slo and not slo.met and "chunk_gap" in slo.limits_ms)


def is_settled(experiment: Experiment, cured: Collection[str], rounds: int) -> bool:
    timed = [v.measured for v in experiment.variants[1:] if v.measured]
    if not timed or any(map(_reduces_failures, experiment.variants[1:])):
        return True
    best = max(timed, key=lambda measured: measured.speedup)
    low, high = best.low or 0.0, best.high or float("inf")
    # With several values, a second round guards the choice between them.
    close = sum(other.speedup * _RESTART_NOISE > best.speedup for other in timed) > 1
    if rounds == 1:
        return (low > _RESTART_NOISE and not close) or high < 1 / _RESTART_NOISE
    hopeless = all(measured.high and measured.high < _MIN_USEFUL_SPEEDUP for measured in timed)
    return rounds % 2 == 0 and (hopeless or choose(experiment, cured)[0] is not None)


def choose(experiment: Experiment, cured: Collection[str]) -> tuple[str | None, dict[str, str]]:
    """The variant to keep, if any, and why each was kept or rejected.

    `cured` are the variants in none of whose runs the cause was found again.
    """
    assessed = {v.name: _assess(v, v.name in cured) for v in experiment.variants[1:]}
    fit = [v for v in experiment.variants[1:] if assessed[v.name][0]]
    chosen = _best(fit) if fit else None
    return chosen, {
        name: "another value did better" if helps and name != chosen else reason
        for name, (helps, reason) in assessed.items()
    }


def _reduces_failures(variant: VariantResult) -> bool:
    """The baseline is failing, and clearly fewer of the variant's requests do."""
    return variant.status in (Status.RESULT, Status.FAILING) and any(
        each.failures[0].failing
        and not each.fails_more
        and any(stage.fails_less for stage in each.stages)
        for each in variant.comparisons.values()
    )


def _assess(variant: VariantResult, cured: bool) -> tuple[bool, str]:
    if _reduces_failures(variant):
        (comparison,) = variant.comparisons.values()
        a, b = (percent(side.share) for side in comparison.failures)
        return True, f"{b} of requests fail, down from {a}"
    if variant.status is not Status.RESULT or not variant.measured:
        return False, variant.reason or "it did not run"
    (comparison,) = variant.comparisons.values()
    before, after = _within_slo(comparison)
    if after < before - _SLO_SLACK:
        return False, f"{after:.0%} of requests meet the SLO, down from {before:.0%}"
    if after > before + _SLO_SLACK:
        return True, f"{after:.0%} of requests meet the SLO, up from {before:.0%}"
    if variant.verdict is Verdict.FASTER and comparison.metric == "e2e_ms":
        return True, "faster"
    if comparison.regression:
        return False, f"slower at some load{_throughput_note(comparison)}"
    first = judge("ttft_ms", comparison.metrics.get("ttft_ms"), comparison.margin)
    if first is Verdict.FASTER and comparison.metrics["e2e_ms"].ratio <= 1 + comparison.margin:
        return True, "the first token comes sooner, and whole requests seem no slower"
    # The diagnosis times a loss itself, which a machine that changes its speed does not blur.
    if cured and variant.measured.speedup > _MIN_USEFUL_SPEEDUP and comparison.metric == "e2e_ms":
        return True, "the finding is gone, though the machine's noise leaves the gain unproved"
    return False, "no gain was shown"


def _throughput_note(comparison: Comparison) -> str:
    name, found = "output_tokens_per_s", comparison.metrics.get("output_tokens_per_s")
    better = found and judge(name, found, comparison.margin) is Verdict.FASTER
    return f", though its throughput is {change(found)}" if found and better else ""


def _within_slo(comparison: Comparison) -> tuple[float, float]:
    shares = [stage.within_slo or (1.0, 1.0) for stage in comparison.stages]
    return sum(a for a, _ in shares) / len(shares), sum(b for _, b in shares) / len(shares)


def _best(variants: list[VariantResult]) -> str:
    """By failures, the SLO, whole requests, and where those are alike by the first token."""
    every = {v.name: comparison for v in variants for comparison in v.comparisons.values()}
    left = {
        name: c for name, c in every.items() if not c.failures[1].failing and "e2e_ms" in c.metrics
    }
    if not left:
        return min(every, key=lambda name: every[name].failures[1].share)
    most = max(_within_slo(comparison)[1] for comparison in left.values())
    left = {name: c for name, c in left.items() if _within_slo(c)[1] >= most - _SLO_SLACK}
    least = min(comparison.metrics["e2e_ms"].ratio for comparison in left.values())
    left = {
        name: c for name, c in left.items() if c.metrics["e2e_ms"].ratio <= least * (1 + c.margin)
    }
    metric = "ttft_ms" if all("ttft_ms" in c.metrics for c in left.values()) else "e2e_ms"
    return min(left, key=lambda name: left[name].metrics[metric].ratio)
