"""From a fitted server and its traffic to the result of `predict`."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from msgspec import structs
from scipy.special import ndtri

from stallscope.diagnosis.prediction import capacity, stages
from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.capacity import Saturated, Traffic
from stallscope.diagnosis.prediction.results import (
    BestSettings,
    Capacity,
    CurvePoint,
    MeasuredRange,
    PredictedStage,
    Settings,
    SloPrediction,
    StepFit,
)
from stallscope.diagnosis.prediction.search import best_settings, change_to
from stallscope.diagnosis.prediction.simulation import Demand, Server
from stallscope.run.experiment import Change
from stallscope.run.manifest import Slo
from stallscope.signals.latency import StageResult
from stallscope.whatif.fitted.device import DeviceChange
from stallscope.whatif.fitted.model import SIZES, StepModel, Term
from stallscope.whatif.jobs import SMALL_TOKENS

_DRAWS = 16
# Standard errors of a step's time that no run shows: of the machine at another time, and of
# scaling to another device.
_LATER_ON_GPU, _LATER_ON_CPU, _OTHER_DEVICE = 0.02, 0.1, 0.04
# The same of a GPU's host. A shared one launched a step in 9 ms, and minutes later in 21.
_HOST_LATER, _OTHER_HOST = 0.25, 0.35
_CURVE_SHARES = (0.05, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 0.95)
_RATE_ERROR, _GUESSED_LENGTHS = 0.04, 0.3
TRUSTED_ERROR = 0.15
_NOTABLE_STALLS = 0.05


@dataclass(frozen=True)
class Predictor:
    """`replay_error` is that of the run's own load. `price_per_hour` is of one replica."""

    basis: Basis
    settings: Settings
    traffic: Traffic
    replay_error: float = 0.0
    device: DeviceChange | None = None
    price_per_hour: float | None = None

    @cached_property
    def server(self) -> Server:
        return self._server(self.basis.fit.model)

    @cached_property
    def seen(self) -> MeasuredRange:
        return stages.measured_range(self.basis.fit.windows)

    def stage(self, demand: Demand, slo: Slo | None) -> PredictedStage:
        outcome, stage = self.server.serve(demand), demand.stage
        likely, log = stages.summarise(outcome, slo), outcome.log
        offered = max(stage.rate_per_s or 0, stage.ramp_to_per_s or 0) or likely.offered_per_s
        share = offered / self._full.rate_per_s if offered else None
        share = share or min(likely.requests_per_s / self._full.requests_per_s, 1.0)
        return PredictedStage(
            **structs.asdict(likely),
            intervals=stages.intervals(
                likely, demand, self.server, self._draws, stages.error_beyond(outcome, self.seen)
            ),
            load_share=share,
            overloaded=share > 1,
            mean_batch=float(log.steps @ log.batch / max(log.steps.sum(), 1)),
            preemptions=outcome.played.served.preemptions,
            cached_share=outcome.cached_share,
            outside_measured_range=stages.outside(outcome, self.seen),
            cost_per_million_tokens=self._cost(likely.output_tokens_per_s),
        )

    def capacity(self) -> Capacity:
        full, middle = self._full, capacity.saturate(self.server, self._quick)
        ratios = [
            capacity.saturate(s, self._quick).rate_per_s / middle.rate_per_s for s in self._draws
        ]
        return Capacity(
            requests_per_s=full.requests_per_s,
            output_tokens_per_s=full.tokens_per_s,
            interval=stages.bounds(full.requests_per_s, ratios, self._error_of_rate),
            saturates_first=capacity.bottleneck(middle, self._quick),
            cost_per_million_tokens=self._cost(full.tokens_per_s),
        )

    def greatest_rate(self, slo: Slo) -> float | None:
        return capacity.greatest_rate(self.server, self._long, slo)

    def within_slo(
        self,
        slo: Slo,
        predicted: Sequence[PredictedStage],
        fixed: Collection[str],
        command: Callable[[Change], str | None],
    ) -> SloPrediction:
        server, traffic, rate = self.server, self._long, self.greatest_rate(slo)
        wanted = max(s.ramp_to_per_s or s.rate_per_s or s.offered_per_s or 0 for s in predicted)
        interval = None
        if rate:
            middle, *each = (
                capacity.greatest_rate(one, self._quick, slo, 1.04, rate) or rate / 100
                for one in (server, *self._draws)
            )
            interval = stages.bounds(rate, [one / middle for one in each], self._error_of_rate)
        tokens = self._full.tokens_per_s / self._full.rate_per_s
        return SloPrediction(
            limits_ms=slo.limits_ms,
            share=slo.share,
            met=all(one.goodput and one.goodput.met and not one.overloaded for one in predicted),
            max_rate_per_s=rate,
            max_rate_interval=interval,
            max_users=capacity.greatest_users(server, self._quick, slo, self._full),
            for_rate_per_s=wanted or None,
            replicas_needed=capacity.replicas_needed(server, traffic, slo, wanted)
            if wanted
            else None,
            cost_per_million_tokens=self._cost(rate * tokens) if rate else None,
            outside_measured_range=self._outside_at(server, rate),
            best=self._best(slo, rate, fixed, command),
        )

    def curve(self) -> Iterator[CurvePoint]:
        for share in _CURVE_SHARES:
            demand = self.traffic.at_rate(self.server, share * self._full.rate_per_s)
            yield curve_point(stages.summarise(self.server.serve(demand), None))

    def describe_fit(self) -> StepFit:
        fit, model, seen = self.basis.fit, self.server.model, self.seen
        batches, sizes = (
            SIZES[first : max(math.ceil(math.log2(max(most, 1))), first) + 1]
            for first, most in ((0, seen.batch), (4, seen.step_tokens))
        )
        decode_s = model.decode_s(batches) + model.seconds(Term.SEQUENCE) * batches
        times = self.server.engines.times
        launch_s = np.where(sizes <= times.graph_tokens, times.graph_floor_s, times.prefill_floor_s)
        small_s = times.small_token_s * sizes * (sizes < SMALL_TOKENS)
        prefill_s = np.maximum(model.mixed_s(sizes) + small_s, launch_s)
        return StepFit(
            source="counters" if self.basis.counted else "streams",
            seconds=float(fit.windows.length_s @ (1 - fit.windows.overlapping)),
            decode_ms=dict(zip(map(int, batches), (1000 * decode_s).tolist(), strict=True)),
            prefill_ms=dict(zip(map(int, sizes), (1000 * prefill_s).tolist(), strict=True)),
            context_ms_per_1000_tokens=1e6 * model.seconds(Term.CONTEXT),
            transit_ms=1000 * model.seconds(Term.TRANSIT),
            noise=fit.noise,
            replay_error=self.replay_error,
            measured_range=seen,
        )

    def caveats(self) -> Iterator[str]:
        basis, settings = self.basis, self.settings
        yield from basis.warnings
        if abs(self.replay_error) > TRUSTED_ERROR:
            yield (
                f"The simulation is off by {self.replay_error:+.0%} on the run's own load, so "
                "something that it does not model is at work. `stallscope diagnose` may name it."
            )
        if basis.fit.stalled_share > _NOTABLE_STALLS:
            yield (
                f"Stalls took {basis.fit.stalled_share:.0%} of the run, as when kernels compile at "
                "first use. The prediction has none; the upper ends of its intervals do."
            )
        unknown = [
            flag
            for flag, value in (
                ("--slots", settings.slots),
                ("--batch-tokens", settings.batch_tokens),
                ("--kv-tokens", settings.kv_tokens),
            )
            if value is None
        ]
        if unknown:
            yield f"The run does not show {', '.join(unknown)}, so no such limit was simulated."
        if settings.device != basis.recorded.device and not settings.host_speed:
            yield (
                "The other GPU is taken to be in a host as fast as the run's. Another host can "
                "matter more than the GPU: `doctor --verbose` times each, for --host-speed."
            )
        if basis.manifest and basis.manifest.server.speculates:
            yield "Speculation is fitted as quicker steps, and may gain less in larger batches."

    @cached_property
    def _quick(self) -> Traffic:
        return replace(self.traffic, requests=self.traffic.requests // 4)

    @cached_property
    def _long(self) -> Traffic:
        """Misses come in bursts, so the luck of 4,000 arrivals moves the greatest rate by 5%."""
        return replace(self.traffic, least=4 * self.traffic.requests)

    @cached_property
    def _full(self) -> Saturated:
        return capacity.saturate(self.server, self.traffic)

    @cached_property
    def _error_of_rate(self) -> float:
        return math.hypot(_RATE_ERROR, stages.error_beyond(self._full.outcome, self.seen))

    @cached_property
    def _draws(self) -> list[Server]:
        fit = self.basis.fit
        later = _LATER_ON_GPU if fit.model.on_accelerator else _LATER_ON_CPU
        error = math.hypot(
            later, fit.drift, self.replay_error / 2, _OTHER_DEVICE * bool(self.device)
        )
        if self.basis.counted and self.basis.counted.lengths_assumed:
            error = math.hypot(error, _GUESSED_LENGTHS)
        # Evenly spaced quantiles, so that a few draws have the whole spread.
        places = ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
        host_error = _OTHER_HOST if self.device and not self.settings.host_speed else _HOST_LATER
        factors = np.exp([error * places, host_error * np.roll(places, _DRAWS // 4)]).T
        # The run's stalls may go on.
        factors[-2] /= max(1 - fit.stalled_share, 0.05)
        models = zip(fit.draws(_DRAWS), factors.tolist(), strict=True)
        return [self._server(model.slowed(*factor)) for model, factor in models]

    def _server(self, model: StepModel) -> Server:
        model = model.slowed(1, 1 / (self.settings.host_speed or 1))
        return Server(
            self.basis, self.device.applied(model) if self.device else model, self.settings
        )

    def _best(
        self,
        slo: Slo,
        rate: float | None,
        fixed: Collection[str],
        command: Callable[[Change], str | None],
    ) -> BestSettings | None:
        settings = best_settings(self.server, self._quick, slo, self.seen, fixed)
        best = replace(self.server, settings=settings)
        most = rate if settings == self.settings else capacity.greatest_rate(best, self._long, slo)
        if rate and (most or 0) <= rate:
            best, most = self.server, rate
        if not most:
            return None
        change = change_to(best.settings, best)
        return BestSettings(
            best.settings, most, change.flags, command(change), self._outside_at(best, most)
        )

    def _outside_at(self, server: Server, rate: float | None) -> tuple[str, ...]:
        return (
            stages.outside(server.serve(self._quick.at_rate(server, rate)), self.seen)
            if rate
            else ()
        )

    def _cost(self, tokens_per_s: float) -> float | None:
        price = self.price_per_hour
        if not tokens_per_s:
            return None
        return price and price * self.settings.replicas / 3600 / tokens_per_s * 1e6


def curve_point(stage: StageResult, label: str = "") -> CurvePoint:
    ttft_ms, tpot_ms, e2e_ms = (s.mean or 0.0 for s in (stage.ttft_ms, stage.tpot_ms, stage.e2e_ms))
    return CurvePoint(stage.output_tokens_per_s, ttft_ms, tpot_ms, e2e_ms, label)
