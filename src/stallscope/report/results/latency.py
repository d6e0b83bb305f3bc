"""Latency and throughput as tables, with a row for each stage and each of its classes."""

from collections import Counter
from collections.abc import Callable, Iterator

from stallscope.diagnosis.results import Measurement
from stallscope.diagnosis.verdict import say_failed
from stallscope.report.document import Block, Table, Text
from stallscope.run.tables import RATE_LIMITED, TokenSource
from stallscope.signals.goodput import SloResult
from stallscope.signals.latency import Figures, Length, StageResult
from stallscope.signals.spread import Spread

_Columns = dict[str, Callable[[Figures], str]]

_TOO_FEW = "*"
_LIMITED = "Rate-\nlimited"
_COUNTED = {
    TokenSource.SERVER.value: "by the server",
    TokenSource.TOKEN_LISTS.value: "from the stream's logprobs or token ids",
    TokenSource.TOKENIZER.value: "with the tokenizer",
    TokenSource.CHUNKS.value: "as one for each chunk",
}


def blocks(result: Measurement) -> list[Block]:
    return [*_tables(result), *(Text(note, "quiet") for note in _notes(result))]


def _tables(result: Measurement) -> list[Table]:
    speed: _Columns = {
        "OK": lambda f: str(f.requests.ok),
        "Failed": lambda f: str(f.requests.failed),
        _LIMITED: lambda f: str(f.requests.failures.get(RATE_LIMITED, 0)),
        "Req/s": lambda f: number(f.requests_per_s),
        "Inputs/s": lambda f: number(f.inputs_per_s),
        "Input\ntok/s": lambda f: number(f.input_tokens_per_s),
        "Total\ntok/s": lambda f: number(f.output_tokens_per_s),
        "User\ntok/s": lambda f: number(f.user_tokens_per_s.p50),
        "TTFT\nmean": lambda f: number(f.ttft_ms.mean),
        "TTFT\np99": lambda f: _percentile(f.ttft_ms, "p99"),
        "TPOT\nmean": lambda f: number(f.tpot_ms.mean),
        "TPOT\np99": lambda f: _percentile(f.tpot_ms, "p99"),
        "E2E\nmean": lambda f: number(f.e2e_ms.mean),
        "E2E\np50": lambda f: number(f.e2e_ms.p50),
        "E2E\np99": lambda f: _percentile(f.e2e_ms, "p99"),
    }
    detail: _Columns = {
        "First answer\nmean": lambda f: number(f.first_answer_ms.mean),
        "Chunk gap\np50 / max": lambda f: _pair(f.chunk_gap_ms.p50, f.chunk_gap_ms.max),
        "Client wait\nmean / max": lambda f: _pair(f.client_wait_ms.mean, f.client_wait_ms.max),
        "Tokens in\nreal / asked": lambda f: _length(f.input_length),
        "Tokens out\nreal / asked": lambda f: _length(f.output_length),
    }
    objective: _Columns = {
        "Within SLO": lambda f: f"{f.goodput.share:.1%}" if f.goodput else "-",
        "Goodput req/s": lambda f: number(f.goodput.requests_per_s if f.goodput else None),
        "Goodput tok/s": lambda f: number(f.goodput.output_tokens_per_s if f.goodput else None),
        "SLO": _outcome,
    }
    labelled, unused = list(_labelled(result)), _unused_columns(result)
    shown = (
        {name: cell for name, cell in columns.items() if not name.startswith(unused)}
        for columns in (speed, detail, *([objective] if result.slo else []))
    )
    return [
        Table(
            ("Load", *columns),
            [(label, *(cell(figures) for cell in columns.values())) for label, figures in labelled],
        )
        for columns in shown
    ]


def _unused_columns(result: Measurement) -> tuple[str, ...]:
    """How the headings begin of figures that this kind of load does not have."""
    stages = result.stages
    pooled = any(stage.inputs_per_s is not None for stage in stages)
    timed = any(stage.ttft_ms.count or stage.tpot_ms.count for stage in stages)
    whole = not timed and (pooled or any(stage.e2e_ms.count for stage in stages))
    generated = not pooled or any(stage.output_tokens for stage in stages)
    return (
        *(("User", "TTFT", "TPOT", "First answer", "Chunk gap") if whole else ("E2E\np50",)),
        *(() if generated else ("Total", "Tokens out", "Goodput tok/s")),
        *(() if pooled else ("Input",)),
        *(() if any(RATE_LIMITED in stage.requests.failures for stage in stages) else (_LIMITED,)),
    )


def _notes(result: Measurement) -> list[str]:
    if not any(stage.requests.ok for stage in result.stages):
        return []
    stamped = "by the kernel" if result.timestamps == "kernel" else "as the client read them"
    sources = dict.fromkeys(name for stage in result.stages for name in stage.token_sources)
    pieces = "chunks" if any(stage.ttft_ms.count for stage in result.stages) else "answers"
    lines = [f"Times are in ms from the scheduled send; {pieces} were stamped {stamped}."]
    if sources:
        lines.append(f"Tokens were counted {' and '.join(_COUNTED.get(s, s) for s in sources)}.")
    if (hits := result.prefix_cache.hit_share) is not None:
        lines[-1] += f" The prefix cache held {hits:.0%} of the prompts."
    spreads = (one for _, figures in _labelled(result) for one in (figures.ttft_ms, figures.e2e_ms))
    if any(_has_too_few(spread, "p99") for spread in spreads):
        lines.append(f"{_TOO_FEW} Too few samples for this percentile: it may well be higher.")
    return lines


def _failures(result: Measurement) -> str:
    """Empty if no request failed."""
    counts = [stage.requests for stage in result.stages]
    kinds = sum((Counter(one.failures) for one in counts), Counter[str]())
    total = kinds.total() + sum(one.ok for one in counts)
    return f"{say_failed(kinds, total)}, and are left out of the figures." if kinds else ""


def headline(result: Measurement) -> str:
    """For a benchmark, which has no verdict."""
    return f"{_failures(result)} {_speeds(result)}".lstrip()


def _speeds(result: Measurement) -> str:
    served = [stage for stage in result.stages if stage.e2e_ms.count]
    if not (best := max(served, key=_throughput, default=None)):
        return "No request finished."
    opening = "At most" if len(served) > 1 else "It gave"
    rates = {
        "tokens": best.output_tokens_per_s,
        "inputs": best.inputs_per_s,
        "input tokens": None if best.output_tokens else best.input_tokens_per_s,
    }
    amounts = " and ".join(f"{number(rate)} {unit}" for unit, rate in rates.items() if rate)
    latency = f"A request took {number(best.e2e_ms.mean)} ms on average"
    if best.ttft_ms.count:
        tpot = f", and mean TPOT {number(best.tpot_ms.mean)} ms" * bool(best.tpot_ms.count)
        latency = f"Mean TTFT was {number(best.ttft_ms.mean)} ms{tpot}"
    amounts = amounts or f"{number(best.requests_per_s)} answers"
    return f"{opening} {amounts} a second ({stage_label(best)}). {latency}."


def _throughput(figures: Figures) -> tuple[float, float]:
    return figures.output_tokens_per_s, figures.requests_per_s


def slo_sentence(slo: SloResult) -> str:
    limits = ", ".join(f"{name} {ms:g} ms" for name, ms in slo.limits_ms.items())
    sentence = f"The SLO ({limits}, for {100 * slo.share:g}% of requests) was "
    sentence += "met." if slo.met else "not met."
    if slo.max_rate_per_s:
        sentence += f" The highest rate that met it is {slo.max_rate_per_s:g} a second."
    return sentence


def _labelled(result: Measurement) -> Iterator[tuple[str, Figures]]:
    for stage in result.stages:
        yield stage_label(stage), stage
        yield from ((f" {part.name}", part) for part in stage.classes)


def stage_label(stage: StageResult) -> str:
    if stage.rate_per_s:
        ramp = f"-{stage.ramp_to_per_s:g}" if stage.ramp_to_per_s else ""
        arrivals = f"{stage.rate_per_s:g}{ramp}/s"
    elif stage.offered_per_s or stage.concurrency is None:
        arrivals = "trace"
    else:
        return f"{stage.concurrency} at once"
    return f"{arrivals}, cap {stage.concurrency}" if stage.concurrency else arrivals


def _outcome(figures: Figures) -> str:
    if figures.goodput is None or figures.goodput.met:
        return "met"
    limited = figures.requests.failures.get(RATE_LIMITED, 0)
    failed = {"failed": figures.requests.failed - limited, RATE_LIMITED: limited}
    missed = figures.goodput.missed | failed
    return "missed: " + ", ".join(f"{count} {name}" for name, count in missed.items() if count)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 1 else 2}f}"


def _has_too_few(spread: Spread, name: str) -> bool:
    return spread.count > 0 and name in spread.too_few_for


def _percentile(spread: Spread, name: str) -> str:
    return number(getattr(spread, name)) + (_TOO_FEW if _has_too_few(spread, name) else "")


def _pair(first: float | None, second: float | None) -> str:
    return f"{number(first)} / {number(second)}"


def _length(length: Length) -> str:
    means = (length.real.mean, length.asked.mean)
    return " / ".join("-" if mean is None else f"{mean:.0f}" for mean in means)
