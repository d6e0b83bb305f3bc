"""What a reader must know before trusting a diagnosis: warnings, and what was not seen."""

from collections.abc import Iterator

from stallscope.analysis.budget import BudgetLine, State
from stallscope.analysis.timeline import Timeline
from stallscope.causes.ranking import NOTICEABLE_SHARE
from stallscope.causes.suspect import Case
from stallscope.engines.engine import Signal
from stallscope.run.manifest import Blindspot
from stallscope.run.reader import Run
from stallscope.run.tables import Process

_TRUSTED_REPLAY_ERROR = 0.05

# States that cost time but have no cause to their name.
_NAMELESS = {
    State.UNSENT: "went to waiting in the client; raise --concurrency or lower --rate",
    State.TRANSIT: "was spent outside the engine: in the network, a proxy or the API front end",
    State.OWN_THREADS: "went to waiting for CPUs held by the server's threads or the recorder",
    State.STOLEN: "was taken by the hypervisor",
    State.UNEXPLAINED: "is unexplained: the engine stalled for a reason that was not seen",
}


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
    if (case.timeline.requests.choices > 1).any():
        yield "A request with n above 1 takes several slots, so a queue behind it may be missed."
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
