"""Warnings about the measurement itself: what makes its figures other than they seem."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stallscope.run.manifest import Ending, Manifest, Workload
from stallscope.run.reader import Run
from stallscope.run.tables import Purpose, Refusal, TokenSource
from stallscope.signals.cache import PrefixCache
from stallscope.signals.latency import StageResult
from stallscope.signals.requests import Requests
from stallscope.units import counted

_ENDINGS = {
    Ending.INTERRUPTED: "it was interrupted",
    Ending.SERVER_GONE: "the server stopped answering",
    Ending.WRITE_FAILED: "a write failed, as on a full disk",
    Ending.WORKER_GONE: "one of the load's processes died or was cut off",
    Ending.RECORDER_GONE: "the recorder was killed, or is still running",
}

_UNCOUNTED_CHUNKS = (
    "a chunk's tokens are not counted, so the total is spread evenly over the chunks"
)
_MARKED = "each prompt begins with a few extra words instead, to keep it out of the prefix cache"
_UNMATCHED = "the probe's steps cannot be matched to these requests"
_COST_WITHOUT = {
    "stream_options": "the server may not count tokens, and a prompt's length is then not known",
    "stream_options.continuous_usage_stats": _UNCOUNTED_CHUNKS,
    "timings_per_token": _UNCOUNTED_CHUNKS,
    "ignore_eos": "answers may end before the length that was asked for",
    "temperature": "answers are sampled at the server's default, and differ from run to run",
    "cache_salt": _MARKED,
    "cache_prompt": _MARKED,
    "rid": _UNMATCHED,
    "request_id": _UNMATCHED,
    "store": "the server may keep these requests",
}

_CLOSE = 0.1
_BUSY_CLIENT = 0.9
_LATE_MEAN_MS = 10
_STALL_MS = 250
_NOTABLE_WAIT_MS = 5
_LEAST_REQUESTS_FOR_SEARCH = 30


def load_warnings(
    run: Run, sent: Requests, stages: tuple[StageResult, ...], cache: PrefixCache
) -> Iterator[str]:
    manifest = run.manifest
    if manifest.ending is not Ending.COMPLETE:
        yield f"The run was cut short: {_ENDINGS[manifest.ending]}. This is what was recorded."
    if run.damaged:
        yield f"The run was cut short by damage to its files: {', '.join(run.damaged)}."
    if failures := sum((Counter(stage.requests.failures) for stage in stages), Counter[str]()):
        kinds = ", ".join(f"{count} {kind}" for kind, count in failures.items())
        yield (
            f"{counted(failures.total(), 'request')} failed ({kinds}); the figures are of the "
            "others."
        )
    for field in dict.fromkeys(run.column(Refusal, "field")):
        if field == "max_tokens":
            yield "The server refused max_tokens, so max_completion_tokens was sent instead."
            continue
        cost = _COST_WITHOUT.get(field, "some figures are less exact")
        yield f"The server refused the optional field {field}, so it was left out: {cost}."
    yield from dataset_warnings(manifest.workload)
    for number, stage in enumerate(stages, 1):
        for warning in _client_warnings(stage):
            yield f"Stage {number}: {warning}" if len(stages) > 1 else warning
    ok = sent.where(sent.sent_for(Purpose.LOAD) & sent.ok)
    if len(ok):
        yield from _answer_warnings(manifest, ok)
        yield from _cache_warnings(manifest, cache, len(stages))
    if manifest.workload.find_max_rate:
        yield from _search_warnings(stages)


def dataset_warnings(workload: Workload) -> Iterator[str]:
    for file in dict.fromkeys(spec.dataset for spec in workload.classes if spec.dataset):
        if file.skipped:
            yield (
                f"Skipped {counted(file.skipped, 'row')} of {file.name} ({file.skipped_for}); "
                f"the first is {file.first_skipped}."
            )
        if file.unsent:
            yield (
                f"The text in {', '.join(file.unsent)} of {file.name} was not sent. If it is part "
                "of the prompt, name all its columns with --column A,B."
            )
        yield from (f"{file.name}: {note}." for note in file.notes)


def _client_warnings(stage: StageResult) -> Iterator[str]:
    wait_ms, offered, sent = stage.client_wait_ms, stage.offered_per_s, stage.sent_per_s
    behind = offered and sent and sent < (1 - _CLOSE / 2) * offered
    held = (wait_ms.mean or 0) > _CLOSE * (stage.e2e_ms.mean or 0)
    if (behind or held) and (wait_ms.mean or 0) > _NOTABLE_WAIT_MS:
        rates = f" ({sent:.3g} of {offered:.3g} a second)" if behind else " at all times"
        cap = f"; --concurrency {stage.concurrency} caps those in flight" * bool(stage.concurrency)
        yield (
            f"The offered rate was not reached{rates}: requests waited in the client for "
            f"{wait_ms.mean:.0f} ms on average and {wait_ms.max:.0f} at most, which is in their "
            f"latency{cap}."
        )
    if not (client := stage.client):
        return
    if client.cpu_share >= _BUSY_CLIENT or client.late_mean_ms >= _LATE_MEAN_MS:
        yield (
            f"The client itself was the limit: it used {client.cpu_share:.0%} of a core and ran "
            f"{client.late_mean_ms:.0f} ms late. Give it more --workers, or CPUs of its own."
        )
    elif client.late_max_ms >= _STALL_MS:
        yield (
            f"The client itself stalled for {client.late_max_ms:.0f} ms, so a gap or a wait of "
            "that length may not be the server's."
        )


def _answer_warnings(manifest: Manifest, ok: Requests) -> Iterator[str]:
    model, served = manifest.workload.model, manifest.server.models
    if served and model not in served:
        listed = ", ".join(served)
        yield f"The server has no model {model!r}, but answered anyway. It lists: {listed}."
    if (ok.counted_by == TokenSource.CHUNKS.value).any():
        yield (
            "The server reported no token counts, so each chunk is counted as one token"
            f"{'' if manifest.workload.tokenizer else '; --tokenizer would count them'}."
        )
    if (ok.whole & (ok.tokens == 0) & (ok.inputs == 0)).any():
        yield (
            "The server reported no token counts, so answers that came whole count as none"
            f"{'' if manifest.workload.tokenizer else '; --tokenizer would count them'}."
        )
    if ok.hidden_tokens.any():
        yield (
            f"{ok.hidden_tokens.sum() / ok.tokens.sum():.0%} of the output tokens were reasoning "
            "that was not sent. Its time is in TTFT, and TPOT is of the other tokens."
        )
    limited = ok.where((ok.asked_tokens > 0) & (ok.tokens > 0))
    if len(limited) and abs(limited.tokens.sum() / limited.asked_tokens.sum() - 1) > _CLOSE:
        yield (
            f"Answers had {limited.tokens.mean():.0f} tokens on average, not the "
            f"{limited.asked_tokens.mean():.0f} requested."
        )
    streamed = ok.where(ok.streamed)
    if unanswered := int(np.isnan(streamed.answer_s).sum() * bool(manifest.workload.classes)):
        yield (
            f"{counted(unanswered, 'request')} ended before any answer text, so had no "
            f"first_answer_ms{'; raise --output-tokens' * bool(streamed.whole.any())}."
        )
    burst = ok.show_steps and np.median((ok.last_s - ok.first_s) / ok.tokens) < 2e-5
    if burst and ok.tokens.mean() >= 8:
        yield "Each answer came in one burst: something buffers the stream, so TTFT holds decoding."


def _cache_warnings(manifest: Manifest, cache: PrefixCache, stages: int) -> Iterator[str]:
    mode, hits = manifest.workload.cache, cache.hit_share
    whose = " (of all clients)" * (cache.source == "metrics")
    if hits is None:
        if cache.state.startswith("unknown") and stages > 1:
            yield "Each stage may have found its prompts in the prefix cache; try --cache cold."
    elif mode == "warm":
        # With shared prefixes only those are warmed; otherwise the whole prompts are.
        prefixed = any(spec.prefix_tokens for spec in manifest.workload.classes)
        if hits < ((prefixed and cache.shared_share) or 1) / 2:
            yield f"The prefix cache was not warm: it held {hits:.0%} of the prompt tokens{whose}."
    elif hits > (0.5 if cache.shared_share is None else 0.25 + 0.75 * cache.shared_share):
        yield (
            f"The prefix cache held {hits:.0%} of the prompt tokens{whose}, so TTFT is not that of "
            f"new prompts{'' if mode == 'cold' else '; --cache cold prevents that'}."
        )


def _search_warnings(stages: tuple[StageResult, ...]) -> Iterator[str]:
    met = [stage for stage in stages if stage.goodput and stage.goodput.met]
    if len(met) == len(stages):
        yield "No rate that was tried missed the SLO, so the highest may be higher still."
    if met and (count := max(stage.requests.ok for stage in met)) < _LEAST_REQUESTS_FOR_SEARCH:
        yield (
            f"The highest rate rests on {counted(count, 'request')}; raise --duration or "
            "--requests."
        )
