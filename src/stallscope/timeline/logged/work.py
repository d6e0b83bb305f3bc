"""Reports, requests and benchmarks in one form: a row for each stretch of an engine's work."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.served import RUN_ROWS, Benchmark, Deployment, Report, Request, Series
from stallscope.signals.pages.window import Window
from stallscope.signals.series import Flags, Floats, ratio
from stallscope.timeline.counters.gaps import streams_per_step

# For a cache whose size is not logged: a usual one, and one that hardly any is smaller than.
_USUAL_KV_TOKENS, _SMALL_KV_TOKENS = 250_000, 20_000
# A cache that grows by this much more than the output explains is taking a prompt.
_MUCH_GROWTH, _LEAST_GROWTH = 4, 0.002
# With this many requests at both ends, an engine was hardly idle in between. Nor was one that had
# some in nearly all of so many reports.
_NEVER_IDLE, _MANY_REPORTS, _NEARLY_ALL = 4, 5, 0.9
_ENOUGH_TOKENS = 8


class Kind(Enum):
    REPORTS = auto()
    REQUESTS = auto()
    BENCHMARK = auto()
    PAGES = auto()


@dataclass(frozen=True, kw_only=True)
class Work:
    """Sums are weighted, where a row stands for several. `running_s` includes the two phases.

    A stream's token took from `token_s` to `most_token_s`. That holds where the engine was `busy`
    throughout, is good enough to judge where it is `measured`, and is of decoding alone where it
    is `plain`. `prompts` are the tokens that were prefilled meanwhile, and `held` those in the
    KV cache.
    """

    kind: Kind
    seconds: Floats
    running_s: Floats
    prefill_s: Floats
    decode_s: Floats
    queue_s: Floats
    tokens: Floats
    batch: Floats
    prompts: Floats
    held: Floats
    token_s: Floats
    most_token_s: Floats
    busy: Flags
    measured: Flags
    plain: Flags
    weight: float = 1.0
    # Each field of the reports or of the requests.
    columns: dict[str, Floats] = field(default_factory=dict)

    @property
    def step_prompts(self) -> Floats:
        return ratio(self.prompts * self.batch, self.tokens)


def before(values: Floats) -> Floats:
    return np.append(values[:1], values[:-1])


def runs_of(flags: Flags) -> list[slice]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(first, end) for first, end in zip(edges[::2], edges[1::2], strict=True)]


def _columns(series: Series[Report] | Series[Request]) -> dict[str, Floats]:
    names = series.rows[0].__struct_fields__
    return {n: np.array([getattr(row, n) or 0 for row in series.rows], float) for n in names}


def of_reports(series: Series[Report], deployment: Deployment) -> Work:
    """A report has the requests of one moment, so those of its period lie between two reports'."""
    own = _columns(series)
    running, kv, period_s = own["running"], own["kv_usage"], own["seconds"]
    follows = own["follows"] > 0
    follows[:: RUN_ROWS if series.weight > 1 else len(follows)] = False
    own["follows"], seconds = follows.astype(float), period_s * series.weight
    earlier = np.where(follows, before(running), running)
    fewest, most = np.minimum(earlier, running), np.maximum(earlier, running)
    tokens, prompts = (own[f"{name}_tokens_per_s"] * seconds for name in ("output", "prompt"))
    # A prompt may be counted only when its prefill ends.
    growth = (kv - before(kv)) * follows
    grown = growth * (deployment.kv_tokens or _SMALL_KV_TOKENS) * series.weight
    unlisted = (prompts == 0) & (growth >= _LEAST_GROWTH) & (grown > _MUCH_GROWTH * tokens)
    busy = follows & (fewest > 0)
    loaded = (fewest >= _NEVER_IDLE) | (np.minimum(own["waiting"], before(own["waiting"])) > 0)
    if len(active := running[tokens > 0]) >= _MANY_REPORTS:
        loaded |= (active > 0).mean() >= _NEARLY_ALL
    alone = (prompts == 0) & ~unlisted & (running <= earlier)
    measured = busy & (tokens > 0) & (alone | (loaded & ~unlisted))
    nothing = np.zeros_like(seconds)
    return Work(
        kind=Kind.REPORTS,
        seconds=seconds,
        running_s=running * seconds,
        prefill_s=nothing,
        decode_s=nothing,
        queue_s=own["waiting"] * seconds,
        tokens=tokens,
        batch=np.maximum(most, 1),
        prompts=np.where(unlisted, grown, prompts),
        held=own["kv_tokens"]
        if own["kv_tokens"].any()
        else kv * (deployment.kv_tokens or _USUAL_KV_TOKENS),
        token_s=fewest * seconds / np.maximum(tokens, 0.1),
        most_token_s=most * seconds / np.maximum(tokens, 0.1),
        busy=busy,
        measured=measured,
        plain=measured & alone,
        weight=series.weight,
        columns=own,
    )


def of_requests(series: Series[Request]) -> Work:
    """Requests that ran together waited for each other's prompts, which are taken to be alike."""
    own, weight = _columns(series), series.weight
    tokens, batch = own["output_tokens"], np.maximum(own["batch"], 1)
    running_s = (own["prefill_s"] + own["decode_s"] + own["running_s"]) * weight
    token_s = ratio(own["decode_s"], tokens)
    measured = (tokens >= _ENOUGH_TOKENS) & (token_s > 0)
    others = (
        (batch - 1) / batch * np.maximum(own["prefilled_tokens"], own["prefilled_tokens"].mean())
    )
    return Work(
        kind=Kind.REQUESTS,
        seconds=running_s / batch,
        running_s=running_s,
        prefill_s=own["prefill_s"] * weight,
        decode_s=own["decode_s"] * weight,
        queue_s=own["waited_s"] * weight,
        tokens=tokens * weight,
        batch=batch,
        prompts=others * weight,
        held=(own["prompt_tokens"] + tokens / 2) * batch,
        token_s=token_s,
        most_token_s=token_s,
        busy=measured & (own["batch"] == 1) & (own["prompt_tokens"] > 0),
        measured=measured,
        plain=measured & (own["batch"] == 1),
        weight=weight,
        columns=own,
    )


def of_benchmark(result: Benchmark) -> Work:
    """By Little's law, the batch is the time that requests decoded over the time that passed."""
    count, steps = result.requests, max(result.output_tokens - 1, 1)
    return _of_means(
        Kind.BENCHMARK,
        seconds=result.duration_s,
        prefill_s=count * result.ttft_s,
        decode_s=count * result.decode_s,
        tokens=count * steps,
        batch=float(ratio(count * result.decode_s, result.duration_s)),
        prompts=count * result.prompt_tokens,
        context=result.prompt_tokens + steps / 2,
    )


def of_pages(window: Window, prefill_s: float, decode_s: float, queue_s: float) -> Work:
    """Only to set the pages' time for a token beside the model and the device of a log."""
    tokens, finished = window.gained(Signal.OUTPUT_TOKENS), window.gained(f"{Signal.E2E_S}.count")
    steps = window.gained(Signal.STEPS)
    batch = streams_per_step(window) or max(
        *window.levels(Signal.RUNNING), float(ratio(tokens, steps))
    )
    return _of_means(
        Kind.PAGES,
        seconds=(prefill_s + decode_s) / max(batch, 1),
        prefill_s=prefill_s,
        decode_s=decode_s,
        tokens=tokens,
        batch=batch,
        prompts=window.computed_prompt_tokens or window.gained(Signal.COMPUTED_PROMPT_TOKENS),
        context=float(ratio(window.gained(Signal.PROMPT_TOKENS) + tokens / 2, finished)),
        queue_s=queue_s,
    )


def _of_means(
    kind: Kind, *, batch: float, prompts: float, context: float, queue_s: float = 0, **sums: float
) -> Work:
    own = {name: np.array([amount], float) for name, amount in sums.items()}
    token_s, streams = ratio(own["decode_s"], own["tokens"]), np.array([max(batch, 1.0)])
    measured, never = (own["tokens"] >= _ENOUGH_TOKENS) & (token_s > 0), np.zeros(1, bool)
    return Work(
        kind=kind,
        seconds=own["seconds"],
        running_s=own["prefill_s"] + own["decode_s"],
        prefill_s=own["prefill_s"],
        decode_s=own["decode_s"],
        queue_s=np.array([queue_s], float),
        tokens=own["tokens"],
        batch=streams,
        # One stream alone waits for no other's prompt.
        prompts=prompts * np.minimum(streams - 1, 1),
        held=context * streams,
        token_s=token_s,
        most_token_s=token_s,
        busy=never,
        measured=measured,
        plain=never,
    )
