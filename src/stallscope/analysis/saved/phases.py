"""The request-seconds of a window by phase."""

from stallscope.analysis.budget import Phase
from stallscope.analysis.saved.window import Window
from stallscope.engines.engine import Signal


def finished(window: Window) -> float:
    """Zero also for an engine that does not count its requests."""
    return window.gained(f"{Signal.E2E_S}.count")


def phase_seconds(window: Window) -> dict[Phase, float]:
    """Empty if no request finished. A phase that the engine does not time is left out."""
    if e2e_s := window.mean(Signal.E2E_S):
        return {phase: s * finished(window) for phase, s in _means_s(window, e2e_s).items()}
    if decode_s := window.gained(Signal.DECODE_TOTAL_S):
        return {Phase.PREFILL: window.gained(Signal.PREFILL_TOTAL_S), Phase.DECODE: decode_s}
    return {}


def _means_s(window: Window, e2e_s: float) -> dict[Phase, float]:
    """Means, since a request adds to some histograms early and to others when it ends."""
    queue_s, ttft_s = window.mean(Signal.QUEUE_S), window.mean(Signal.TTFT_S)
    prefill_s, decode_s = window.mean(Signal.PREFILL_S), window.mean(Signal.DECODE_S)
    if prefill_s is None or decode_s is None:
        if ttft_s is None:
            return {}
        prefill_s, decode_s = max(ttft_s - (queue_s or 0), 0), max(e2e_s - ttft_s, 0)
    means_s = {} if queue_s is None else {Phase.QUEUE: queue_s}
    means_s |= {Phase.PREFILL: prefill_s, Phase.DECODE: decode_s}
    inside_s = sum(means_s.values())
    fit = e2e_s / max(inside_s, e2e_s)
    return {Phase.OUTSIDE: e2e_s - inside_s * fit} | {p: s * fit for p, s in means_s.items()}
