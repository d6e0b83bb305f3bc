"""Finds the difference that can move a term. Where several fit as well, none is named."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from stallscope.causes.base.registry import CAUSES, cause_of
from stallscope.comparison.conditions import (
    BATCH,
    IN_FLIGHT,
    OUTPUT_LENGTH,
    PROMPT_LENGTH,
    PROMPT_RATIO,
    TEMPLATE_LENGTH,
    UNCACHED,
    UNSET,
    WEIGHT_BITS,
    Difference,
    option_name,
)
from stallscope.comparison.explanation import moves
from stallscope.comparison.explanation.moves import Move
from stallscope.comparison.parts import Parts
from stallscope.diagnosis.results import Diagnosis
from stallscope.engines.defaults import defaults_of
from stallscope.engines.option_kinds import Kind, kind_of, words_of
from stallscope.engines.stages import Stage
from stallscope.run.manifest import Option
from stallscope.timeline.budget import Phase
from stallscope.timeline.costs.excess import IN_STACKS, STATES
from stallscope.timeline.costs.suspects import Symptoms, rank_options
from stallscope.timeline.state import STEP_OVERHEADS, State

_FIELDS = "load.sampling"
# These can move any term of a step, and are scored as a suspect is.
_GENERAL = {
    **dict.fromkeys((WEIGHT_BITS, "server.model", "host.cpu_model", "host.gpus"), 5.0),
    "version.engine": 2.0,
    **dict.fromkeys(("version.torch", "version.triton", "version.flashinfer"), 1.5),
    **dict.fromkeys(("version.cuda", "version.driver", "version.transformers"), 1.0),
}
_LOAD = ("load.concurrency", "load.rate_per_s")
_SLOTS = ("setting.slots", "setting.parallel", "setting.max_num_seqs")
# The first that differs counts.
_BY_AMOUNT = {
    moves.QUEUE: (*_LOAD, *_SLOTS, IN_FLIGHT),
    moves.BATCH: (*_LOAD, *_SLOTS, BATCH),
    moves.PREFILLS: (*_LOAD, *_SLOTS, BATCH),
    moves.OUTPUT_TOKENS: (OUTPUT_LENGTH,),
    moves.PROMPT_TOKENS: (TEMPLATE_LENGTH, PROMPT_LENGTH, PROMPT_RATIO, UNCACHED),
}
_THREADS = re.compile(r"(^|-)threads($|-batch)")
_OF_THREADS = (State.OVERSUBSCRIBED, State.OWN_THREADS)
_IN_STEPS = (*STEP_OVERHEADS, State.HEAVY_SAMPLING, State.OVERSUBSCRIBED)
_MOVED_BY_FIELDS = (State.FRONTEND, State.GC, State.DELIVERY, State.HEAVY_SAMPLING, State.WAITING)
# These add about as much to any step, so they cannot account for much more in a prefill.
_IN_EACH_STEP, _STEPS_IN_A_PREFILL = (Kind.DEBUG, Kind.SAMPLING, Kind.GRAMMAR), 4
# The least score that is named, what a term of its own kind multiplies it by, and a near tie.
_LIKELY, _OWN_TERM, _NEAR = 1.2, 2.0, 0.8


@dataclass(frozen=True)
class Blame:
    """`fast` and `slow` are the two sides, whichever is A. `found` is the slow one's diagnosis."""

    fast: Parts
    slow: Parts
    found: Diagnosis
    differences: Sequence[Difference]

    def of(self, move: Move) -> tuple[str | None, str | None]:
        """The cause, and the name of the difference."""
        if move.phase:
            return self._of_step(move.term, move.phase)
        state = move.state or (State.WAITING if move.term == moves.QUEUE else None)
        cause = cause_of(state) if state and cause_of(state) in CAUSES else None
        by_fields = next((c for c in self._in_steps if self._named_by(c) == [_FIELDS]), None)
        if by_fields and state in _MOVED_BY_FIELDS and not self._named_by(cause):
            return by_fields, _FIELDS
        stated = (name for name in _BY_AMOUNT.get(move.term, ()) if name in self._names)
        named = _only(self._named_by(cause) or self._of_loss(move, cause))
        return cause, named or next(stated, None)

    def _of_loss(self, move: Move, cause: str | None) -> list[str]:
        if move.state in _OF_THREADS:
            return self._of_threads
        if move.term == moves.PROMPT_TOKENS and TEMPLATE_LENGTH in self._names:
            return [name for name, kind in self._kinds.items() if kind is Kind.TEMPLATE]
        settings = CAUSES[cause].settings if cause and move.state else ()
        return [name for name in self._names if name.partition(".")[2] in settings]

    @cached_property
    def scores(self) -> dict[str, float]:
        """How well each difference fits the slower steps."""
        ranked = rank_options(list(self._options), self.slow.setup.model, self._symptoms)
        # What one side did not record is not known to differ.
        known = {one.name for one in self.differences if UNSET not in (one.a, one.b)}
        scores = {name: score for name, score in _GENERAL.items() if name in known}
        for one in ranked:
            assert one.option
            scores.setdefault(self._options[one.option], one.score)
        return scores

    def _of_step(self, term: str, phase: Phase) -> tuple[str | None, str | None]:
        if term not in (moves.WHOLE, moves.FIRST_TOKEN, *moves.ON_DEVICE, *Stage, "host"):
            return cause_of(State.HOST_CODE), self._naming(term)
        for cause in self._in_steps:
            if named := _only(self._named_by(cause)):
                return cause, named
        if cause_of(State.OVERSUBSCRIBED) in self._in_steps and self._of_threads:
            return cause_of(State.OVERSUBSCRIBED), _only(self._of_threads)
        too_short = _IN_EACH_STEP if phase is Phase.PREFILL and self._outgrows_decode else ()
        scores = {
            name: score * (_OWN_TERM if self._kinds.get(name) == term else 1)
            for name, score in self.scores.items()
            if self._kinds.get(name) not in too_short
        }
        most = max(scores.values(), default=0.0)
        named = _only([name for name in scores if most >= _LIKELY and scores[name] > _NEAR * most])
        state = STATES.get(self._kinds.get(named or "", Kind.OTHER))
        return cause_of(state) if state else next(iter(self._in_steps), None), named

    @cached_property
    def _in_steps(self) -> list[str]:
        """The slow side's findings that make its steps slower."""
        return [f.cause for f in self.found.findings if {*CAUSES[f.cause].states} & {*_IN_STEPS}]

    @cached_property
    def _outgrows_decode(self) -> bool:
        pairs = zip(self.fast.work, self.slow.work, strict=True)
        decode_ms, prefill_ms = (slow.each_ms - fast.each_ms for fast, slow in pairs)
        return prefill_ms > _STEPS_IN_A_PREFILL * decode_ms

    @cached_property
    def _kinds(self) -> dict[str, Kind]:
        return {name: kind_of(option.name) for option, name in self._options.items()}

    @cached_property
    def _names(self) -> set[str]:
        return {one.name for one in self.differences}

    @cached_property
    def _options(self) -> dict[Option, str]:
        """As the slow side has them, with the name of each one's difference."""
        fast, slow = (
            {one.name: one for one in side.setup.server.options or ()}
            for side in (self.fast, self.slow)
        )
        back = {name: Option(name, o.given_as, o.default or "") for name, o in fast.items()}
        options = {
            one: option_name(name)
            for name, one in (back | slow).items()
            if option_name(name) in self._names
        }
        added = sorted(self.slow.setup.fields - self.fast.setup.fields, key=str)
        return options | {Option(name, name): _FIELDS for name, _ in added}

    @cached_property
    def _of_threads(self) -> list[str]:
        return [n for option, n in self._options.items() if _THREADS.search(words_of(option.name))]

    def _naming(self, package: str) -> str | None:
        words = ((name, re.split(r"\W+", one.value or "")) for one, name in self._options.items())
        return _only([name for name, own in words if package in own])

    def _named_by(self, cause: str | None) -> list[str]:
        """The differences that this finding blames, or that its remedy would undo."""
        words = [f.culprit or "" for f in self.found.findings if f.cause == cause]
        # The remedies for steps also try what is not likely.
        for remedy in () if cause in self._in_steps else self.found.remedies:
            for change in remedy.changes if remedy.cause == cause else ():
                words += [*change.flags, *change.drop, *change.env, *change.unset]
        long_names = defaults_of(self.slow.setup.server.engine).names
        said = {long_names.get(word, word) for word in re.findall(r"[\w.-]+", " ".join(words))}
        return sorted({n for one, n in self._options.items() if {one.name, one.given_as} & said})

    @cached_property
    def _symptoms(self) -> Symptoms:
        pairs = list(zip(self.fast.work, self.slow.work, strict=False))
        if not pairs:
            return Symptoms(0.0, 0.0, 0.0, 1.0, self.slow.on_gpu)
        decode, prefill = (
            max(b.each_ms / moves.for_size(a, b) / a.each_ms - 1, 0.0) if a.each_ms else 0.0
            for a, b in pairs
        )
        steps = [move for move in moves.subtract(self.fast, self.slow) if move.phase]
        terms = {move.term for move in steps}

        def share(wanted: Collection[str]) -> float:
            own_ms = sum(move.change_ms for move in steps if move.term in wanted)
            return own_ms / max(sum(move.change_ms for move in steps), 1e-9)

        timed = self.slow.on_gpu and terms.isdisjoint((moves.WHOLE, moves.FIRST_TOKEN))
        return Symptoms(
            *(decode, prefill, pairs[1][1].size, pairs[0][1].size, self.slow.on_gpu),
            on_device=share(moves.ON_DEVICE) > 0.5 if timed else None,
            attention=share(["attention"]) if "attention" in terms else None,
            cleared=[kind for kind in IN_STACKS if self.slow.has_stacks and share([kind]) < 0.1],
        )


def _only(names: Collection[str]) -> str | None:
    return next(iter(names)) if len(set(names)) == 1 else None
