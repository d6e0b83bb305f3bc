"""What a reader must know before trusting a result: warnings, and what was not seen."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stallscope.analysis.budget import BudgetLine, State
from stallscope.analysis.latency import StageResult
from stallscope.analysis.requests import Requests
from stallscope.analysis.timeline import Timeline
from stallscope.causes.ranking import NOTICEABLE_SHARE
from stallscope.causes.suspect import Case
from stallscope.engines.engine import Signal
from stallscope.run.manifest import Blindspot, Ending
from stallscope.run.reader import Run
from stallscope.run.tables import Process, Purpose

_TRUSTED_REPLAY_ERROR = 0.05

_ENDINGS = {
    Ending.INTERRUPTED: "it was interrupted",
    Ending.SERVER_GONE: "the server stopped answering",
    Ending.WRITE_FAILED: "a write failed, as on a full disk",
    Ending.RECORDER_GONE: "the recorder was killed, or is still running",
}

# States that cost time but have no cause to their name.
_NAMELESS = {
    State.UNSENT: "went to waiting in the client; raise --concurrency or lower --rate",
    State.TRANSIT: "was spent outside the engine: in the network, a proxy or the API front end",
    State.OWN_THREADS: "went to waiting for CPUs held by the server's threads or the recorder",
    State.STOLEN: "was taken by the hypervisor",
    State.UNEXPLAINED: "is unexplained: the engine stalled for a reason that was not seen",
}


def load_warnings(run: Run, sent: Requests, stages: tuple[StageResult, ...]) -> Iterator[str]:
    manifest = run.manifest
    if manifest.ending is not Ending.COMPLETE:
        yield f"The run was cut short: {_ENDINGS[manifest.ending]}. This is what was recorded."
    if run.damaged:
        yield f"The run was cut short by damage to its files: {', '.join(run.damaged)}."
    if failures := sum((Counter(stage.requests.failures) for stage in stages), Counter[str]()):
        kinds = ", ".join(f"{count} {kind}" for kind, count in failures.items())
        yield f"{failures.total()} request(s) failed ({kinds}) and are left out of the figures."
    ok = sent.where(sent.sent_for(Purpose.LOAD) & sent.ok)
    if len(ok):
        yield from _answer_warnings(run, ok)


def _answer_warnings(run: Run, ok: Requests) -> Iterator[str]:
    workload, served = run.manifest.workload, run.manifest.server.models
    if served and workload.model not in served:
        yield (
            f"The server has no model {workload.model!r}, but answered anyway. "
            f"It lists: {', '.join(served)}."
        )
    if not ok.counted_by_server.all():
        yield "The server reported no token counts, so each chunk is counted as one token."
    if ok.tokens.mean() < 0.9 * workload.output_tokens:
        yield f"Answers had {ok.tokens.mean():.0f} tokens on average, not {workload.output_tokens}."
    if ok.tokens.mean() >= 8 and np.median((ok.last_s - ok.first_s) / ok.tokens) < 2e-5:
        yield "Each answer came in one burst: something buffers the stream, so TTFT holds decoding."
    late_s = ok.sent_s - ok.scheduled_s
    if late_s.sum() > NOTICEABLE_SHARE * (ok.last_s - ok.scheduled_s).sum():
        yield f"The rate was not reached: requests left {late_s.mean():.2f} s late on average."


def nameless_losses(budget: tuple[BudgetLine, ...]) -> list[str]:
    total_s = sum(line.seconds for line in budget)
    shares = {
        state: sum(line.seconds for line in budget if line.state is state) / total_s
        for state in _NAMELESS
    }
    return [
        f"{shares[state]:.0%} of request time {_NAMELESS[state]}."
        for state in sorted(shares, key=lambda state: -shares[state])
        if shares[state] >= NOTICEABLE_SHARE
    ]


def analysis_warnings(case: Case) -> Iterator[str]:
    if abs(error := case.predictor.replay_error) > _TRUSTED_REPLAY_ERROR:
        yield f"The replay is {error:+.0%} off the run, so the predicted gains are rough."
    if preemptions := case.metrics.gained(Signal.PREEMPTIONS):
        yield f"The engine preempted requests {preemptions:.0f} time(s): its KV cache ran out."
    if (others := case.timeline.others_in_batch) >= 0.5:
        yield f"Other clients had {others:.1f} request(s) in our batches on average."


def not_seen(run: Run, timeline: Timeline | None) -> tuple[str, ...]:
    spots = list(run.manifest.missing)
    if run.manifest.command == "bench":
        spots.append(
            Blindspot("host threads and cgroups", "bench does not record them", "run diagnose")
        )
    elif timeline and not timeline.host and (processes := run.rows(Process)):
        reason = f"the process watched ({processes[0].name}) was not seen doing the engine's work"
        spots.append(
            Blindspot("the engine's threads and cgroups", reason, "pass the engine's --pid")
        )
    return (
        *(f"{spot.signal} ({spot.reason}; {spot.unlock})" for spot in spots),
        "engine steps (inferred from the timing of tokens, not recorded inside the engine)",
    )
