"""What a reader must know before trusting a diagnosis: warnings, and what was not seen."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from stallscope.causes.suspect import Case
from stallscope.diagnosis.rank import NOTICEABLE_SHARE
from stallscope.engines.catalogue import engine_named
from stallscope.run.manifest import MissingSignal
from stallscope.run.probe_tables import Kernel, KernelWindow, ProbeNotice, Step
from stallscope.run.reader import Run
from stallscope.run.tables import Gpu, Process
from stallscope.signals.gpus import held_back
from stallscope.signals.series import ratio
from stallscope.timeline.budget import BudgetLine, State
from stallscope.timeline.sources.estimates import runs_eagerly

_TRUSTED_REPLAY_ERROR = 0.05

# States that cost time but have no cause to their name.
_NAMELESS = {
    State.TRANSIT: "was spent outside the engine: in the network, a proxy or the API front end",
    State.OWN_THREADS: "went to waiting for CPUs held by the server's threads or the recorder",
    State.OBSERVER: "went to opening and closing kernel windows; try --kernels after",
    State.STOLEN: "was taken by the hypervisor",
    State.UNEXPLAINED: "is unexplained: the engine stalled for a reason that was not seen",
}


@dataclass(frozen=True)
class Nameless:
    state: State
    share: float

    def __str__(self) -> str:
        return f"{self.share:.0%} of request time {_NAMELESS[self.state]}."


def nameless_losses(budget: tuple[BudgetLine, ...]) -> list[Nameless]:
    """The noticeable ones, largest first."""
    total_s = sum(line.seconds for line in budget)
    losses = (
        Nameless(state, sum(line.seconds for line in budget if line.state is state) / total_s)
        for state in _NAMELESS
    )
    return sorted((one for one in losses if one.share >= NOTICEABLE_SHARE), key=lambda o: -o.share)


def replay_warnings(error: float) -> Iterator[str]:
    if abs(error) > _TRUSTED_REPLAY_ERROR:
        yield f"The replay is {error:+.0%} off the run, so the predicted gains are rough."


def analysis_warnings(case: Case, found: Collection[str]) -> Iterator[str]:
    timed = case.inside and case.inside.device
    if case.gpu_neighbours.busiest and not timed and "gpu-contention" not in found:
        name, percent = case.gpu_neighbours.busiest[0]
        yield f"{name} had the GPU {percent:.0f}% of the time. The probe shows what that costs."
    if (lowered := held_back(case.run)).any() and not timed:
        yield f"The GPU's clock was up to {lowered.max():.0%} low. The probe shows what that costs."
    eager = case.advice.eager_setting
    on_gpu = case.timeline.host and case.timeline.host.uses_accelerator
    unmeasured = on_gpu and not timed and "launch-bound" not in found
    if unmeasured and runs_eagerly(case.run.manifest.server):
        yield f"The server runs with {eager}. The probe shows what that costs."
    if (speculation := case.waste.speculation) and not speculation.plain_s:
        yield "The server drafts tokens. No plain step was seen, so whether that pays is not known."
    if len(case.run.tables[KernelWindow]):
        if case.run.manifest.server.ready_after_s is None:
            yield "After a kernel window, each graph's launch stays slower until a restart."
        if not len(case.run.tables[Kernel]):
            yield "The kernel window is empty: another profiler has used CUPTI in this server."
    if (case.timeline.requests.choices > 1).any() and not case.inside:
        yield "A request with n above 1 takes several slots, so a queue behind it may be missed."
    occupancy = case.timeline.traffic.occupancy
    deferred = ratio(np.sum(occupancy.deferred), occupancy.present.sum())
    if deferred >= NOTICEABLE_SHARE:
        yield (
            f"{deferred:.0%} of the requests in the engine waited for a grammar, a KV transfer or "
            "a LoRA adapter. More slots would not help them."
        )
    if (others := case.timeline.others_in_batch) >= 0.5:
        yield f"Other clients had {others:.1f} request(s) in our batches on average."


def not_seen(run: Run, case: Case | None, steps_unused: str | None) -> tuple[str, ...]:
    """`steps_unused` is why the probe's steps were of no use."""
    spots = list(run.manifest.missing)
    if run.manifest.command == "bench":
        spots.append(
            MissingSignal("host threads and cgroups", "bench does not record them", "run diagnose")
        )
    elif case and not case.timeline.host and (processes := run.rows(Process)):
        reason = f"the process watched ({processes[0].name}) was not seen doing the engine's work"
        spots.append(
            MissingSignal("the engine's threads and cgroups", reason, "pass the engine's --pid")
        )
    notices = dict.fromkeys((notice.part, notice.reason) for notice in run.rows(ProbeNotice))
    spots += [
        MissingSignal(f"the probe's {p}", reason, "see the server's log") for p, reason in notices
    ]
    lines = [f"{spot.signal} ({spot.reason}; {spot.unlock})" for spot in spots]
    inferred = "inferred from the timing of tokens"
    if steps_unused:
        lines.append(f"engine steps ({inferred}; of those recorded, {steps_unused})")
    elif not len(run.tables[Step]):
        unlock = engine_named(run.manifest.server.engine).advice.start_probe
        lines.append(f"engine steps ({inferred}; {unlock or 'this engine has no probe'})")
    model, timed = run.manifest.model, case and case.inside and case.inside.slowdown.experts
    if model and model.experts and run.manifest.hardware.gpus and not timed:
        unlock = "with the probe, add --kernels after"
        lines.append(f"the experts' kernels (no window of them could be judged; {unlock})")
    if not run.manifest.deep and len(run.tables[Gpu]):
        lines.append("CUDA calls, scheduler switches and stacks (add --deep, as root)")
    return tuple(lines)
