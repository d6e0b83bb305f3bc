"""The options that send a recorded load again."""

import json
from collections.abc import Mapping

from stallscope.run.manifest import Manifest, SloMetric, Workload

_DEFAULTS = {
    "endpoint": "chat",
    "input-tokens": "32",
    "prefixes": 1,
    "turns": 1,
    "cache": "auto",
    "concurrency": "1",
    "arrival": "poisson",
    "duration": 10,
    "slo-share": 0.95,
}


def again(manifest: Manifest) -> list[str] | None:
    """What follows `diagnose`. None where the run lacks a part of it, such as a dataset's path."""
    server, workload = manifest.server, manifest.workload
    if manifest.parts or manifest.hosts or workload.fitting or workload.find_max_rate:
        return None
    if (requests := of_requests(manifest)) is None:
        return None
    limits = of_slo(workload.slo.limits_ms, workload.slo.share) if workload.slo else []
    direct = flags({"metrics": server.metrics_url})
    return [server.url, *_of_arrivals(workload), *requests, *limits, *direct]


def of_requests(manifest: Manifest) -> list[str] | None:
    workload = manifest.workload
    if len(workload.classes) != 1 or workload.tokenizer:
        return None
    (spec,) = workload.classes
    if spec.dataset or None in spec.sampling.values():
        return None
    is_first = manifest.server.models[:1] == (workload.model,)
    # A request that generates nothing is never streamed.
    whole = ["--no-stream"] * (not spec.stream and not spec.inputs)
    return whole + flags(
        {
            "model": None if is_first else workload.model,
            "endpoint": spec.endpoint,
            "inputs": spec.inputs,
            "images": spec.images,
            "image-size": spec.image_size and "x".join(map(str, spec.image_size)),
            "input-tokens": spec.input_tokens,
            "output-tokens": spec.output_tokens,
            "prefix-tokens": spec.prefix_tokens,
            "prefixes": spec.prefixes,
            "turns": spec.turns,
            "think-time": spec.think_s,
            "extra-body": spec.sampling and json.dumps(spec.sampling),
            "cache": None if workload.fitting else workload.cache,
            "seed": None if workload.seed is None else str(workload.seed),
        }
    )


def of_slo(limits_ms: Mapping[SloMetric, float], share: float = 0.95) -> list[str]:
    limits = ",".join(f"{name}={_number(ms)}ms" for name, ms in limits_ms.items())
    return flags({"slo": limits, "slo-share": share})


def flags(options: Mapping[str, object]) -> list[str]:
    """Without those that are empty or at their default."""
    given = {name: v for name, v in options.items() if v and v != _DEFAULTS.get(name)}
    return [word for name, value in given.items() for word in (f"--{name}", _number(value))]


def _of_arrivals(workload: Workload) -> list[str]:
    first = workload.stages[0]
    streams, rates = (
        ",".join(dict.fromkeys(_number(v) for s in workload.stages if (v := getattr(s, name))))
        for name in ("concurrency", "rate_per_s")
    )
    options = {
        "rate": rates,
        "ramp-to": first.ramp_to_per_s,
        "arrival": workload.arrival,
        "burstiness": workload.burstiness,
        "requests": first.requests,
    }
    # Beside a rate or a count these two are limits, even at their defaults.
    cap = ["--concurrency", streams] if rates and streams else flags({"concurrency": streams})
    end = ["--duration", _number(first.duration_s)] if first.requests and first.duration_s else []
    return [*cap, *flags(options), *(end or flags({"duration": first.duration_s}))]


def _number(value: object) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
