"""What a reader must know before trusting a diagnosis: warnings, and what was not seen."""

from collections.abc import Iterator

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.engines.catalogue import engine_named
from stallscope.run.manifest import MissingSignal
from stallscope.run.probe_tables import Kernel, KernelWindow, ProbeNotice, Step
from stallscope.run.reader import Run
from stallscope.run.tables import Gpu, Process
from stallscope.signals.series import ratio

_TRUSTED_REPLAY_ERROR = 0.05


def replay_warnings(error: float) -> Iterator[str]:
    if abs(error) > _TRUSTED_REPLAY_ERROR:
        yield f"The replay is {error:+.0%} off the run, so the predicted gains are rough."


def analysis_warnings(seen: LoadEvidence) -> Iterator[str]:
    if len(seen.run.tables[KernelWindow]):
        if seen.run.manifest.server.ready_after_s is None:
            yield "After a kernel window, each graph's launch stays slower until a restart."
        if not len(seen.run.tables[Kernel]):
            yield "The kernel window is empty: another profiler has used CUPTI in this server."
    if (seen.timeline.requests.choices > 1).any() and not seen.probed:
        yield "A request with n above 1 takes several slots, so a queue behind it may be missed."
    occupancy = seen.timeline.traffic.occupancy
    deferred = ratio(np.sum(occupancy.deferred), occupancy.present.sum())
    if deferred >= NOTICEABLE_SHARE:
        yield (
            f"{deferred:.0%} of the requests in the engine waited for a grammar, a KV transfer or "
            "a LoRA adapter. More slots would not help them."
        )
    if (others := seen.timeline.others_in_batch) >= 0.5:
        yield f"Other clients had {others:.1f} requests in our batches on average."


def not_seen(run: Run, seen: LoadEvidence | None, steps_unused: str | None) -> tuple[str, ...]:
    """`steps_unused` is why the probe's steps were of no use."""
    spots = list(run.manifest.missing)
    if run.manifest.command == "bench":
        spots.append(
            MissingSignal("host threads and cgroups", "bench does not record them", "run diagnose")
        )
    elif seen and not seen.timeline.host and (processes := run.rows(Process)):
        reason = f"the process watched ({processes[0].name}) was not seen doing the engine's work"
        spots.append(
            MissingSignal("the engine's threads and cgroups", reason, "pass the engine's --pid")
        )
    notices = dict.fromkeys((notice.part, notice.reason) for notice in run.rows(ProbeNotice))
    spots += [
        MissingSignal(f"the probe's {p}", reason, "see the server's log") for p, reason in notices
    ]
    lines = list(map(str, spots))
    inferred = "inferred from the timing of tokens"
    if steps_unused:
        lines.append(f"engine steps ({inferred}; of those recorded, {steps_unused})")
    elif not len(run.tables[Step]):
        unlock = engine_named(run.manifest.server.engine).advice.start_probe
        lines.append(f"engine steps ({inferred}; {unlock or 'this engine has no probe'})")
    model = run.manifest.decoding_model
    timed = seen and seen.probed and seen.probed.slowdown.experts
    if model and model.experts and run.manifest.hardware.gpus and not timed:
        unlock = "with the probe, add --kernels after"
        lines.append(f"the experts' kernels (no window of them could be judged; {unlock})")
    if not run.manifest.deep and len(run.tables[Gpu]):
        lines.append("CUDA calls, scheduler switches and stacks (add --deep, as root)")
    return tuple(lines)
