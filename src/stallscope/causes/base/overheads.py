"""Words the losses that make every step slow, for the cause that each was booked to."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.engines.fields import group_fields
from stallscope.engines.option_kinds import Kind, is_native, kind_of
from stallscope.engines.stages import Stage
from stallscope.run.experiment import Change
from stallscope.run.manifest import Option
from stallscope.timeline.costs.code_losses import CodeCost
from stallscope.timeline.costs.excess import STATES, Excess
from stallscope.timeline.costs.phases import PhaseCost
from stallscope.timeline.costs.suspects import changed_in
from stallscope.timeline.costs.trials import FieldCost
from stallscope.timeline.state import State
from stallscope.timeline.trace.names import label_of
from stallscope.units import duration

_MOST_TRIED = 3
_MOST_SAMPLED = 0.95
# The least that vLLM and SGLang choose by themselves.
_USUAL_STEP_TOKENS = "2048"
# How far healthy servers lie from the expectation.
_EXPECTATION_ERROR = 1.15


def overhead(seen: LoadEvidence, state: State, advice: str) -> Candidate | None:
    """None if nothing was booked to that state. Settings that can undo it follow the `advice`."""
    account = seen.account
    fields = account.fields if account.field_state is state else None
    code = [one for one in account.code if one.state is state]
    excess = account.excess if account.excess and account.excess.state is state else None
    if not (fields or code or excess):
        return None
    options = list(dict.fromkeys(o for one in code for o in _options_behind(seen, one)))
    culprits = [", ".join(fields.fields)] if fields else []
    culprits += [*map(str, options), *(one.code.function for one in code)]
    sentences = [_of_fields(fields)] if fields else []
    sentences += map(_of_code, code)
    if options:
        sentences.append(f"The server runs with {in_a_list(list(map(str, options)))}.")
    if excess:
        sentences += _of_excess(excess)
        suspects = excess.named or excess.suspects[:_MOST_TRIED]
        culprits += [*(one.label for one in excess.named), *filter(None, [excess.kernel])]
        options += [one.option for one in suspects if one.option]
    changes = tuple(map(undo, dict.fromkeys(options)))[:_MOST_TRIED]
    error = max([_EXPECTATION_ERROR if excess else 1, *(_sampling_error(seen, c) for c in code)])
    tried = " or ".join(map(_say, changes))
    return Candidate(
        " ".join(sentences),
        " ".join(filter(None, (tried and f"Restart it {tried}.", advice))),
        ruled_out_reason=f"it took {seen.timeline.share(state):.0%} of request time",
        culprit=", ".join(dict.fromkeys(culprits)) or None,
        uncertainty=lambda gain: gain.widened(error),
        changes=changes,
        measured_speedup=fields.speedup if fields and not (code or excess) else None,
    )


def with_options(found: Candidate, options: Sequence[Option]) -> Candidate:
    """Blames the changed settings that can cause a loss which was timed in another way."""
    if not (changes := tuple(map(undo, options[:_MOST_TRIED]))):
        return found
    return replace(
        found,
        evidence=f"{found.evidence} The server runs with {in_a_list(list(map(str, options)))}.",
        advice=f"Restart it {' or '.join(map(_say, changes))}. {found.advice}",
        culprit=", ".join((*map(str, options), *filter(None, [found.culprit]))),
        changes=changes,
    )


def unless_tried(seen: LoadEvidence, found: Candidate | None, kind: Kind) -> Candidate | None:
    """Rules out a cause whose request fields were left out in a trial, to no effect."""
    cost = seen.account.fields
    tried = [field for field in cost.fields if kind_of(field) is kind] if cost else []
    if found or not cost or not tried or cost.is_costly:
        return found
    reason = f"trials without {in_a_list(tried)} were {cost.speedup:.2f}x as fast"
    return Candidate(ruled_out_reason=reason)


def undo(option: Option) -> Change:
    if not option.given_as.startswith("-"):
        return Change(unset=(option.given_as,))
    if kind_of(option.name) is Kind.CHUNKS and option.value and option.default is None:
        return Change((option.given_as, _USUAL_STEP_TOKENS))
    if option.value != "" and option.default is not None and option.default[0] != "-":
        return Change((option.given_as, option.default))
    return Change(drop=(option.given_as,))


def say_phase(name: str, cost: PhaseCost) -> str:
    """A clause. The phase must have an expectation."""
    assert cost.expected
    return (
        f"{name} takes {duration(cost.seconds)}, {cost.slowness:.1f}x the "
        f"{duration(cost.expected.seconds)} that this model should take here and "
        f"{cost.seconds / cost.expected.floor_s:.1f}x its floor"
    )


def _sampling_error(seen: LoadEvidence, cost: CodeCost) -> float:
    """The factor by which two standard errors of its share of the samples move the gain."""
    samples, (from_s, until_s) = seen.account.samples, seen.timeline.span_s
    assert samples
    own = samples.in_engine != cost.in_frontend
    count = (own & (samples.end_s > from_s) & (samples.start_s < until_s)).sum()
    share = min(cost.share, _MOST_SAMPLED)
    return 1 + 2 * math.sqrt(share / (1 - share) / max(count, 1))


def _say(change: Change) -> str:
    return (
        f"with {' '.join(change.flags)}"
        if change.flags
        else f"without {(change.drop + change.unset)[0]}"
    )


def _options_behind(seen: LoadEvidence, cost: CodeCost) -> list[Option]:
    """Those that name its package, or else those of its kind whose words its function has too."""
    code, changed = cost.code, changed_in(seen.run)
    if code.stage is Stage.FOREIGN:
        return [one for one in changed if code.package in re.split(r"\W+", one.value or "")]
    own = [one for one in changed if STATES.get(kind_of(one.name)) is cost.state]
    if cost.state is State.DEBUGGING and code.stage is not Stage.DEBUGGING:
        return [one for one in own if is_native(one.name)]
    words = set(re.split(r"[\W_]+", code.function.lower())) - {"vllm", "sglang", ""}
    return [one for one in own if words & set(re.split(r"[\W_]+", one.name.lower()))] or own


def _of_fields(cost: FieldCost) -> str:
    (step_s, bare_step_s), (first_s, bare_first_s) = cost.mean("step_s"), cost.mean("prefill_s")
    several = " The trials did not tell these apart." * (len(group_fields(cost.fields)) > 1)
    return (
        f"In trials, requests without {in_a_list(cost.fields)} were {cost.speedup:.2f}x as fast. A "
        f"token took {duration(bare_step_s)} in place of {duration(step_s)}, and the first one "
        f"{duration(bare_first_s)} in place of {duration(first_s)}.{several}"
    )


def _of_code(cost: CodeCost) -> str:
    code = cost.code
    whose = (
        f"The package {code.package}, which is not the engine's,"
        if code.package
        else f"The stage `{code.stage}`"
    )
    whole = "the requests' time in the API server" if cost.in_frontend else "the engine's steps"
    return (
        f"{whose} adds {cost.share:.0%} of {whole}, by sampled stacks; "
        f"{code.function_share:.0%} of its time is in {code.function}."
    )


def _of_excess(excess: Excess) -> Iterator[str]:
    phases = zip(
        ("A decode step", "A prefill"), (excess.decode, excess.prefill), excess.shares, strict=True
    )
    yield from (f"{say_phase(name, cost)}." for name, cost, share in phases if share)
    if excess.term in ("device", "host"):
        yield f"Most of the excess is the {excess.term}'s."
    elif excess.term:
        kernel = f", above all in {label_of(excess.kernel)}" if excess.kernel else ""
        yield f"Most of the excess is in `{excess.term}`{kernel}."
    if excess.link_bytes_per_s:
        yield f"The GPU receives {excess.link_bytes_per_s / 1e9:.0f} GB/s over PCIe."
    if len(excess.named) == 1:
        yield f"The likeliest reason is {excess.named[0].label}."
    elif suspects := excess.named or excess.suspects[:_MOST_TRIED]:
        labels = in_a_list([one.label for one in suspects], "or")
        yield f"What was seen fits {labels}, none for certain."


def in_a_list(names: Sequence[str], joint: str = "and") -> str:
    return f" {joint} ".join(filter(None, (", ".join(names[:-1]), names[-1])))
