"""Fits a `StepModel` to windows. What they do not show stays near a wide prior, and uncertain."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from stallscope.floors.cost import Step, step_cost
from stallscope.run.model import ModelShape
from stallscope.signals.series import Flags, Floats, Ints, ratio, weighted_quantile
from stallscope.whatif.fitted.model import (
    DECODE_FACTORS,
    MIXED_FACTORS,
    StepModel,
    Term,
    weights_read,
)
from stallscope.whatif.fitted.windows import Windows
from stallscope.whatif.jobs import streaming_delay_s

_MAX_WINDOWS = 5000
# A machine's speed drifts, so the steps of this much time are only one observation.
_BLOCK_S = 1.0
_LEAST_NOISE, _FIRST_NOISE, _MOST_NOISE = 0.01, 0.15, 0.3
# How much a curve's factor changes from one power of two to the next.
_ROUGHNESS_ON_GPU, _ROUGHNESS_ON_CPU = 0.08, 0.2
# A window that took this many times too long held a stall, and not slow steps.
_STALL = 2.5
_PASSES, _SHARPER, _MANY_PREFILLS = 4, 6, 30
_OF_DECODE = np.r_[Term.READING, Term.DECODED_TOKEN, Term.SEQUENCE, Term.CONTEXT]
_OF_DEVICE = np.r_[Term.MIXED_READING, Term.TOKEN, Term.PAIR : Term.LAUNCH]
_OF_HOST = np.r_[Term.LAUNCH : Term.TRANSIT]
_OF_PREFILL = np.r_[_OF_DEVICE, _OF_HOST]


@dataclass(frozen=True)
class Fit:
    """`noise` is the error of a second of steps, and `drift` that of a fifth of the run."""

    model: StepModel
    covariance: Floats
    windows: Windows
    noise: float
    drift: float
    stalled_share: float
    # Of the windows and of the prior together. Only its order among fits of the same ones counts.
    misfit: float

    def draws(self, count: int) -> list[StepModel]:
        """Models that fit about as well, in pairs on opposite sides of the best."""
        zero = np.zeros(len(self.covariance))
        rng = np.random.default_rng(0)
        moves = rng.multivariate_normal(zero, self.covariance, count // 2, check_valid="ignore")
        moved = (self.model.logs + side * move for move in moves for side in (1, -1))
        return [self._as_measured(replace(self.model, logs=logs)) for logs in moved]

    def _as_measured(self, model: StepModel) -> StepModel:
        """A run may show only the sum of some terms, and a draw of their logarithms moves that."""
        steps = self.windows.steps
        for kind, terms in ((steps.tokens == 0, _OF_DECODE), (steps.tokens > 0, _OF_PREFILL)):
            best_s, own_s = (m.step_s(steps)[kind] @ steps.count[kind] for m in (self.model, model))
            if own_s > 0:
                model.logs[terms] += np.log(best_s / own_s)
        return model


def fit_model(
    windows: Windows,
    shape: ModelShape | None,
    *,
    on_accelerator: bool,
    graph_tokens: int,
    overlaps: bool,
    small_passes: bool = False,
) -> Fit:
    """Some window must have a step."""
    windows = windows.thinned(_MAX_WINDOWS)
    rows, means = _prior(windows, shape, on_accelerator, small_passes)
    start = np.linalg.lstsq(rows, means, rcond=None)[0].astype(np.float64)
    tokens = windows.total(windows.steps.count * windows.steps.tokens)
    prefills = tokens > 0
    if on_accelerator:
        # A floor that binds nowhere has no slope to follow, so it starts too high.
        start[[Term.LAUNCH, Term.GRAPH_LAUNCH]] += 1
        if windows.at_client and (eager := tokens > graph_tokens).sum() >= _MANY_PREFILLS:
            quickest_s = np.quantile(windows.length_s[eager], 0.1)
            start[Term.LAUNCH] = max(start[Term.LAUNCH], np.log(quickest_s))
    if prefills.any():
        # From the quickest prefills: beside a prior that is far too low, all would look stalled.
        token_s = weighted_quantile(
            windows.length_s[prefills] / tokens[prefills], tokens[prefills], 0.03
        )
        start[[Term.TOKEN, Term.PAIR, Term.PROMPT]] += max(
            np.log(token_s / 2) - start[Term.TOKEN], 0
        )
    model, noise = (
        StepModel(start, weights_read(shape), on_accelerator, graph_tokens, overlaps, small_passes),
        _FIRST_NOISE,
    )
    # By the time that a window should take, so that a stall does not add to its own weight.
    counted_s = np.minimum(windows.length_s, np.median(windows.length_s))
    for number in range(_PASSES):
        model, covariance = _solve(
            model,
            windows,
            _weights(windows, counted_s),
            noise,
            rows,
            means,
            quickest=number < _PASSES // 2 and prefills.sum() >= _MANY_PREFILLS,
        )
        noise = float(np.clip(_spread(model, windows, _BLOCK_S), _LEAST_NOISE, _MOST_NOISE))
        clean = _without_stall(model, windows)
        counted_s = np.minimum(windows.length_s, _expected_s(model, windows))
        counted_s *= np.where(clean, 1, 0.01)
    own_s = windows.length_s * (1 - windows.overlapping)
    usual = ~_stalled(model, windows)
    expected_s = _expected_s(model, windows) * (1 - windows.overlapping)
    kept = clean & (windows.overlapping == 0)
    model = _on_average(model, windows, kept & ~prefills, _OF_DECODE)
    model = _on_average(model, windows, kept & prefills, _OF_DEVICE, _OF_HOST)
    stalled_share = float(ratio((own_s - expected_s)[~usual].sum(), own_s.sum()))
    drift = _spread(model, windows, own_s.sum() / 5)
    misfit = np.log1p((_errors(model, windows) / _FIRST_NOISE) ** 2).sum()
    misfit += ((rows @ model.logs - means) ** 2).sum()
    return Fit(model, covariance, windows, noise, drift, stalled_share, float(misfit))


def _solve(
    model: StepModel,
    windows: Windows,
    weights: Floats,
    noise: float,
    rows: Floats,
    means: Floats,
    *,
    quickest: bool,
) -> tuple[StepModel, Floats]:
    """The `quickest` windows are followed at first, since most long prompts may have stalled."""
    # Of the error itself, since a short window has little weight and may still be far off.
    reach = 2 * noise * np.minimum(1 / weights, 3)

    def residuals(logs: Floats) -> Floats:
        errors = _errors(replace(model, logs=logs), windows) / reach
        # A stall makes a window any amount too long, and nothing makes one too short.
        short = errors * np.sqrt(2 / (np.sqrt(1 + errors**2) + 1))
        sharp = _SHARPER if quickest else 1
        softened = np.where(errors > 0, np.sqrt(np.log1p((sharp * errors) ** 2)) / sharp, short)
        return np.concatenate([softened * reach * weights / noise, rows @ logs - means])

    found = least_squares(residuals, model.logs, ftol=1e-4, xtol=1e-4, max_nfev=40)
    slopes = np.asarray(found.jac, float)
    return replace(model, logs=found.x), np.linalg.inv(slopes.T @ slopes).astype(float)


def _on_average(model: StepModel, windows: Windows, kept: Flags, *groups: Ints) -> StepModel:
    """The fit follows the usual step, and a queue the mean one. The host varies most."""

    def scaled(moves: Floats) -> StepModel:
        logs = model.logs.copy()
        for terms, move in zip(groups, moves, strict=True):
            logs[terms] += move
        return replace(model, logs=logs)

    spread = np.sqrt(_expected_s(model, windows).clip(min=1e-9))

    def residuals(moves: Floats) -> Floats:
        errors = (windows.length_s - _expected_s(scaled(moves), windows)) / spread
        return np.append(errors[kept], 0.1 * moves)

    return scaled(np.asarray(least_squares(residuals, np.zeros(len(groups))).x, float))


def _weights(windows: Windows, counted_s: Floats) -> Floats:
    """Only a request's own way to the engine shows the transit, however short that is."""
    counted_s = np.maximum(counted_s, _BLOCK_S / 30 * (windows.sent_tokens > 0))
    return np.asarray(np.sqrt(np.minimum(counted_s / _BLOCK_S, 1)))


def _expected_s(model: StepModel, windows: Windows) -> Floats:
    steps, sent = windows.steps, windows.sent_tokens
    counts = steps.count * (1 - steps.ahead * (not model.overlaps))
    transit_s = model.seconds(Term.TRANSIT) * (sent > 0) + model.seconds(Term.TRANSIT_TOKEN) * sent
    transit_s += model.seconds(Term.REQUEST) * windows.sent_beside
    step_s = model.step_s(steps)
    streaming_s = model.seconds(Term.STREAMING)
    delay_s = steps.ahead * streaming_delay_s(
        model.seconds(Term.INTAKE) / streaming_s, streaming_s * steps.batch, step_s
    )
    delay_s += steps.ahead * steps.batch * model.seconds(Term.QUIET_INTAKE)
    engine_s = windows.total(counts * step_s + delay_s) + transit_s
    if not windows.at_client:
        return engine_s
    passing_s = streaming_s * steps.batch + 2 * model.seconds(Term.REQUEST) * steps.prompts
    return engine_s + _backlog_growth_s(windows, windows.total(counts * passing_s) - engine_s)


def _backlog_growth_s(windows: Windows, excess_s: Floats) -> Floats:
    """The API server falls behind by what its work exceeds the engine's, and then catches up."""
    own = np.flatnonzero(windows.overlapping == 0)
    between_s = np.diff(windows.end_s[own], prepend=0) - windows.length_s[own]
    # Nothing is left over after a window without streams, or from another engine.
    streams = windows.total(windows.steps.batch)[own] > 0
    between_s = np.where(streams & (between_s > -1e-6), between_s, excess_s.clip(min=0).sum())
    behind_s = np.cumsum(np.stack([-between_s, excess_s[own]], axis=1))
    behind_s -= np.minimum.accumulate(behind_s.clip(max=0))
    growth_s = np.zeros(len(windows))
    growth_s[own] = behind_s[1::2] - behind_s[::2]
    return growth_s


def _errors(model: StepModel, windows: Windows) -> Floats:
    return np.asarray(np.log(windows.length_s / _expected_s(model, windows).clip(min=1e-9)))


def _stalled(model: StepModel, windows: Windows) -> Flags:
    """One stall is a smaller part of a window of several prefills."""
    reach = (_STALL - 1) / np.sqrt(windows.prefills.clip(min=1))
    return np.asarray(_errors(model, windows) >= np.log1p(reach))


def _without_stall(model: StepModel, windows: Windows) -> Flags:
    """Where stalls are common, a window of several prefills probably has one that does not show."""
    stalled = _stalled(model, windows)
    share = float(ratio(windows.length_s @ stalled, windows.length_s.sum()))
    return np.asarray(~stalled & ((1 - share) ** (windows.prefills - 1).clip(min=0) > 0.5))


def _spread(model: StepModel, windows: Windows, block_s: float) -> float:
    """The relative error over blocks of time."""
    kept = ~_stalled(model, windows) & (windows.overlapping == 0)
    took_s, expected_s = windows.length_s[kept], _expected_s(model, windows)[kept]
    _, block = np.unique(np.cumsum(took_s) // max(block_s, 1e-9), return_inverse=True)
    if len(sums_s := np.bincount(block, took_s)) < 3:
        return _MOST_NOISE / 3
    errors = np.log(sums_s / np.bincount(block, expected_s))
    return float(np.sqrt(np.average(errors**2, weights=sums_s)))


def least_step_s(windows: Windows) -> float:
    counts = windows.total(windows.steps.count)
    return weighted_quantile(windows.length_s / counts.clip(min=1e-9), counts, 0.1)


def _prior(
    windows: Windows, shape: ModelShape | None, on_accelerator: bool, small_passes: bool
) -> tuple[Floats, Floats]:
    """Rows and means, each divided by its standard deviation. Most terms are set beside another."""
    context, pair, sure = (1e-5, 1e-4, 1.5) if on_accelerator else (5e-4, 1e-3, 1.5)
    if shape and (one := step_cost(shape, Step(context_tokens=1000))).traffic.kv:
        prompt = step_cost(shape, Step(sequences=0, prefill_tokens=1000)).operations
        context = (
            one.traffic.kv / 1000 / max(one.traffic.weights, 1) * (2 if on_accelerator else 10)
        )
        pair = 2 * max(prompt.attention, 1) / 500 / max(prompt.total - prompt.attention, 1)
        sure = 0.7 if on_accelerator else 1.2
    step_s, steps = least_step_s(windows), windows.steps
    if not on_accelerator:
        # Its step may take the same at any batch, or grow with it.
        batch = weighted_quantile(steps.batch, steps.count * (steps.batch > 0), 0.1)
        step_s /= max(batch, 1) ** 0.5
    beliefs: list[tuple[Term, Term | None, float, float]] = [
        (Term.READING, None, step_s, 1.5),
        (Term.MIXED_READING, Term.READING, 1.1, 0.3),
        (Term.TOKEN, Term.READING, 1 / 250 if on_accelerator else 1 / 10, 1.5),
        (Term.DECODED_TOKEN, Term.TOKEN, 1.0, 0.4),
        # A batch is multiplied in the kernels of a small pass.
        (Term.SEQUENCE, Term.SMALL_TOKEN, 1.3, 0.5)
        if small_passes
        else (Term.SEQUENCE, Term.TOKEN, 0.5 if on_accelerator else 1.0, 1.2),
        (Term.CONTEXT, Term.READING, context, sure),
        (Term.PAIR, Term.TOKEN, pair, sure),
        (Term.PROMPT, Term.TOKEN, 3.0, 1.5),
        (Term.BESIDE_PREFILL, Term.SEQUENCE, 0.2, 1.5),
        (Term.SMALL_TOKEN, Term.TOKEN, 2.0, 1.0),
        (Term.LAUNCH, Term.GRAPH_LAUNCH, 2.0, 0.5),
        (Term.GRAPH_LAUNCH, None, 0.01 if on_accelerator else 1e-4, 0.8),
        (Term.LAUNCH_SEQUENCE, None, 2e-5, 0.8),
        (Term.DECODE_LAUNCH, Term.GRAPH_LAUNCH, 0.25, 0.3),
        (Term.TRANSIT, None, 0.004, 1.2),
        (Term.TRANSIT_TOKEN, None, 2e-6, 0.7),
        (Term.STREAMING, None, 5e-5, 0.8),
        (Term.REQUEST, Term.STREAMING, 12.0, 0.8),
        (Term.INTAKE, Term.STREAMING, 22.0, 0.3),
        (Term.QUIET_INTAKE, Term.STREAMING, 2.0, 0.5),
    ]
    unit, rows, means = np.eye(MIXED_FACTORS.stop), [], []
    for term, beside, value, error in beliefs:
        rows.append((unit[term] - (0 if beside is None else unit[beside])) / error)
        means.append(np.log(value) / error)
    roughness = _ROUGHNESS_ON_GPU if on_accelerator else _ROUGHNESS_ON_CPU
    for factors in (DECODE_FACTORS, MIXED_FACTORS):
        rows += [
            unit[factors].mean(axis=0) / roughness,
            *np.diff(unit[factors], axis=0) / roughness,
        ]
    return np.array(rows), np.pad(means, (0, len(rows) - len(means)))
