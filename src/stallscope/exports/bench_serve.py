"""A load's stages with the keys, and by the definitions, of `vllm bench serve --save-result`."""

from collections.abc import Iterator
from datetime import datetime

import msgspec
import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Manifest, Slo, Stage
from stallscope.signals.chunks import Streams
from stallscope.signals.requests import UNFINISHED, Requests
from stallscope.signals.series import Floats, ratio

_Keys = dict[str, object]
_CHAT = "openai-chat"
_BACKENDS = {"completions": "openai", "embeddings": "openai-embeddings", "rerank": "vllm-rerank"}


def result_lines(manifest: Manifest, sent: Requests, streams: Streams) -> Iterator[bytes]:
    """One line for each stage, as `--append-result` leaves them."""
    load = sent.load()
    for number, stage in enumerate(manifest.workload.stages):
        if len(requests := load.where(load.stage == number)):
            keys = _setup(manifest, stage, requests)
            keys |= _figures(requests, streams, manifest.workload.slo)
            yield msgspec.json.encode(keys) + b"\n"


def _setup(manifest: Manifest, stage: Stage, sent: Requests) -> _Keys:
    workload = manifest.workload
    endpoints = {spec.endpoint for spec in workload.classes}
    backend = _BACKENDS.get(endpoints.pop(), _CHAT) if len(endpoints) == 1 else _CHAT
    began_s = (manifest.started_ns + manifest.wall_clock.offset_ns) / NS_PER_S
    ended = datetime.fromtimestamp(began_s + np.fmax(sent.sent_s, sent.last_s).max())
    keys: _Keys = {
        "date": ended.strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": backend,
        "backend": backend,
        "label": None,
        "model_id": workload.model,
        "tokenizer_id": None,
        "num_prompts": len(sent),
        "request_rate": stage.rate_per_s or "inf",
        "burstiness": "inf" if workload.arrival == "constant" else workload.burstiness or 1.0,
        "max_concurrency": stage.concurrency,
    }
    if stage.ramp_to_per_s:
        keys["ramp_up_strategy"] = "linear"
        keys |= {"ramp_up_start_rps": stage.rate_per_s, "ramp_up_end_rps": stage.ramp_to_per_s}
    return keys


def _figures(sent: Requests, streams: Streams, slo: Slo | None) -> _Keys:
    ok = sent.where(sent.ok)
    duration_s = float(np.fmax(sent.sent_s, sent.last_s).max() - sent.scheduled_s.min())
    prompts = np.where(np.isnan(ok.prompt_tokens), ok.asked_prompt_tokens, ok.prompt_tokens)
    tokens_in, tokens_out = round(np.nansum(prompts)), round(ok.tokens.sum())
    # vLLM starts a request's clock at the real send, and takes the first chunk for one token.
    times_s = {
        "ttft": ok.first_s - ok.sent_s,
        "tpot": ratio(ok.last_s - ok.first_s, ok.tokens - 1),
        "e2e": ok.last_s - ok.sent_s,
    }
    limits_ms = {n: ms for n, ms in (slo.limits_ms if slo else {}).items() if n in times_s}
    good = ~np.any([1000 * times_s[name] > ms for name, ms in limits_ms.items()], axis=0)
    return {
        "duration": duration_s,
        "completed": len(ok),
        "failed": int((~sent.ok & (sent.failure != UNFINISHED)).sum()),
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "request_throughput": float(ratio(len(ok), duration_s)),
        "request_goodput": float(ratio(good.sum(), duration_s)) if limits_ms else None,
        "output_throughput": float(ratio(tokens_out, duration_s)),
        "total_token_throughput": float(ratio(tokens_in + tokens_out, duration_s)),
        "max_concurrent_requests": _peak_requests(ok) if len(ok) else 0,
        "rtfx": 0.0,
        **({} if len(ok) and ok.whole.all() else _of_streams(ok, times_s, streams)),
        **_spread("e2el", times_s["e2e"]),
    }


def _of_streams(ok: Requests, times_s: dict[str, Floats], streams: Streams) -> _Keys:
    """vLLM leaves these out for embeddings too."""
    streamed = ok.where(~ok.whole)
    gaps = streams.all_gaps(streamed.id, np.ones(len(streamed))) if len(streamed) else None
    return {
        "max_output_tokens_per_s": _peak_chunks(streamed, gaps.end_s) if gaps else 0.0,
        **_spread("ttft", times_s["ttft"][~ok.whole]),
        **_spread("tpot", times_s["tpot"][~ok.whole & (ok.tokens > 1)]),
        **_spread("itl", gaps.end_s - gaps.start_s if gaps else np.zeros(0)),
    }


def _peak_chunks(ok: Requests, later_s: Floats) -> float:
    """The most chunks in one whole second."""
    seconds = (np.append(ok.first_s, later_s) - ok.sent_s.min()).astype(int)
    return float(np.unique(seconds, return_counts=True)[1].max())


def _peak_requests(ok: Requests) -> int:
    """The most requests that overlap one whole second. Fewer may have been in flight together."""
    began, ended = (np.sort(s - ok.sent_s.min()).astype(int) for s in (ok.sent_s, ok.last_s))
    return int((np.searchsorted(began, began, "right") - np.searchsorted(ended, began)).max())


def _spread(name: str, times_s: Floats) -> _Keys:
    """Zero without samples, as in vLLM."""
    ms = 1000 * times_s if len(times_s) else np.zeros(1)
    figures = {
        "mean": ms.mean(),
        "median": np.median(ms),
        "std": ms.std(),
        "p99": np.percentile(ms, 99),
    }
    return {f"{figure}_{name}_ms": float(value) for figure, value in figures.items()}
