"""Explains a change between summaries, by as much of a budget as both have."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean

from msgspec import structs

from stallscope.comparison.conditions import BATCH, GRAPH_SHARE, UNSET, Difference, option_name
from stallscope.comparison.explanation import build, moves
from stallscope.comparison.explanation.blame import Blame
from stallscope.comparison.explanation.moves import Move
from stallscope.comparison.metrics import E2E_PER_TOKEN, RUNNING_PER_TOKEN, STEP
from stallscope.comparison.parts import Parts, Setup, Work, add
from stallscope.comparison.results import Explained
from stallscope.comparison.samples import RunSample
from stallscope.comparison.stages import summaries
from stallscope.comparison.summary import Lines, Traffic, quotient
from stallscope.comparison.traffic import has_the_same_load, mean_traffic
from stallscope.engines.option_kinds import kind_of
from stallscope.timeline.budget import Phase
from stallscope.timeline.state import State

Side = Sequence[RunSample]

# The phases that each figure is made of.
_PHASES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("e2e_ms", E2E_PER_TOKEN), tuple(Phase)),
    RUNNING_PER_TOKEN: (Phase.PREFILL, Phase.DECODE),
    "tpot_ms": (Phase.DECODE,),
    STEP: (Phase.PREFILL, Phase.DECODE, "step"),
}
_ORDINARY = (State.COMPUTING, State.WAITING, moves.FIRST_TOKEN)
_ON_HOST = (State.LAUNCHING, State.HOST_WORK, "kernel-gaps")


class Summarised:
    """Two sides at one load, each run with one stage."""

    def __init__(self, a: Side, b: Side, metric: str) -> None:
        self._sides, self.metric = (a, b), metric if metric in _PHASES else "e2e_ms"
        stages = [[run.stages[0] for run in side] for side in self._sides]
        self._each = list(map(summaries, stages))
        self._traffic = list(map(mean_traffic, stages))
        if has_the_same_load(*stages):
            self._traffic = [replace(one, batch=None) for one in self._traffic]
        every = [one for side in self._each for one in side]
        self._alike = len({one.source for one in every}) == 1 and all(one.lines for one in every)
        timed = all(self.metric in one.figures for one in every)
        self.budgets = [self._lines(side) if timed else {} for side in (0, 1)]

    def explain(self, differences: Sequence[Difference]) -> tuple[Explained, ...]:
        if not all(self.budgets):
            return ()
        a_ms, b_ms = (sum(lines.values()) for lines in self.budgets)
        slow = int(b_ms > a_ms)
        if self.metric == STEP:
            names, causes = {one.name for one in differences}, self._each[slow][0].causes
            return build.listed(
                self._step_moves(), b_ms - a_ms, lambda m: (causes.get(m.term), _of_step(m, names))
            )
        parts = [self._parts(side, differences) for side in (0, 1)]
        blame = Blame(parts[1 - slow], parts[slow], self._sides[slow][0].diagnosis, differences)
        return build.listed(moves.subtract(*parts), b_ms - a_ms, blame.of)

    def _lines(self, side: int) -> Lines:
        """They add up to the figure."""
        each = self._each[side]
        whole_ms = geometric_mean(one.figures[self.metric] for one in each)
        if self._alike:
            lines = add([one.lines for one in each])
            lines = {key: s for key, s in lines.items() if key[0] in _PHASES[self.metric]}
            total = sum(lines.values())
            return {key: whole_ms * s / total for key, s in lines.items()} if total else {}
        if not all("tpot_ms" in one.figures for one in each):
            return {}
        decode_ms = geometric_mean(one.figures["tpot_ms"] for one in each) * self._steps(side)
        if self.metric == "e2e_ms" and all("ttft_ms" in one.figures for one in each):
            decode_ms = whole_ms - geometric_mean(one.figures["ttft_ms"] for one in each)
        decode_ms = min(max(decode_ms, 0.0), whole_ms)
        first = State.COMPUTING.value if self.metric == RUNNING_PER_TOKEN else moves.FIRST_TOKEN
        return {("prefill", first): whole_ms - decode_ms, ("decode", "computing"): decode_ms}

    def _steps(self, side: int) -> float:
        tokens = [one.output_tokens for one in self._traffic]
        return max((tokens[side] or 2) - 1, 1) if self.metric == "e2e_ms" and all(tokens) else 1.0

    def _parts(self, side: int, differences: Sequence[Difference]) -> Parts:
        lines, traffic, steps = self.budgets[side], self._traffic[side], self._steps(side)
        own = add([{phase: ms} for (phase, state), ms in lines.items() if state in _ORDINARY])
        states = add([{State(s): ms} for (_, s), ms in lines.items() if s not in _ORDINARY])
        decode_ms, prefill_ms = own.get(Phase.DECODE, 0.0), own.get(Phase.PREFILL, 0.0)
        # A request queues behind work like its own.
        queued = own.get(Phase.QUEUE, 0.0) / max(decode_ms + prefill_ms, 1e-12)
        others = states.pop(State.OTHER_PREFILL, 0.0) / prefill_ms if prefill_ms else 0.0
        first = moves.FIRST_TOKEN if ("prefill", moves.FIRST_TOKEN) in lines else moves.WHOLE
        prompt = traffic.prompt_tokens if self.metric == "e2e_ms" else traffic.prompt_ratio
        if prompt and all(one.uncached_tokens for one in self._traffic):
            prompt *= quotient(traffic.uncached_tokens, traffic.prompt_tokens) or 1.0
        work = (
            Work({moves.WHOLE: decode_ms / steps}, queued * steps, steps, traffic.batch or 0.0),
            Work({first: prefill_ms}, queued, 1 + others, prompt or 0.0),
        )
        run = self._sides[side][0].parts
        setup = _with_resolved(run.setup, self._sides, differences)
        return Parts(sum(lines.values()), states, work, setup, run.on_gpu)

    def _step_moves(self) -> Iterator[Move]:
        a, b = (_as_work(*own) for own in zip(self.budgets, self._traffic, strict=True))
        factor, phases = moves.for_size(a, b), {phase for phase, _ in self.budgets[0]}
        phase = next((one for one in Phase if one in phases), None)
        for term in a.terms_ms | b.terms_ms:
            yield Move(term, a.terms_ms.get(term, 0.0), b.terms_ms.get(term, 0.0) / factor, phase)
        yield Move(moves.BATCH, 0.0, b.each_ms * (1 - 1 / factor))


def _as_work(lines: Lines, traffic: Traffic) -> Work:
    return Work({term: ms for (_, term), ms in lines.items()}, 0, 1, traffic.batch or 0.0)


def _of_step(move: Move, differing: set[str]) -> str | None:
    if move.term == moves.BATCH:
        fitting = [BATCH]
    elif move.term in _ON_HOST:
        fitting = [GRAPH_SHARE]
    else:
        fitting = [f"kernel.{move.term}", "server.layers", "server.ranks", "host.gpus"]
    return found[0] if len(found := [name for name in fitting if name in differing]) == 1 else None


def _with_resolved(setup: Setup, sides: Sequence[Side], differences: Sequence[Difference]) -> Setup:
    """What the engine chose can be blamed like a flag, unless a flag of its kind differs too."""
    given = (one for side in sides for one in side[0].parts.setup.server.options or ())
    differing = {one.name: UNSET not in (one.a, one.b) for one in differences}
    kinds = {kind_of(one.name) for one in given if option_name(one.name) in differing}
    chosen = (
        one
        for one in setup.resolved
        if differing.get(option_name(one.name)) and kind_of(one.name) not in kinds
    )
    options = (*(setup.server.options or ()), *chosen)
    return replace(setup, server=structs.replace(setup.server, options=options))
