"""The GPU runs below its full clock, because of heat, a hardware slowdown, a clock setting or a
lowered power limit.

The default power limit does not count. The prediction is for the full clock, up to the memory
bandwidth. Without the probe it is only a warning.
"""

from dataclasses import replace

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import HistoryEvidence, LiveEvidence
from stallscope.run.history import HostSignal
from stallscope.run.tables import Gpu
from stallscope.signals.gpus import THROTTLE_REASONS, fixable_reasons, throttled_share
from stallscope.timeline.state import State

_ADVICE = (
    "Check its cooling and power supply, and the limits that nvidia-smi -q -d CLOCK,POWER shows."
)


def detect(seen: LiveEvidence) -> Candidate | None:
    run = seen.run
    if not (run.column(Gpu, "max_sm_clock_mhz") > 0).any():
        return None
    low_by = throttled_share(run)
    held, share = low_by > 0, seen.timeline.share(State.GPU_THROTTLED)
    if not held.any():
        reason = "nothing but its default power limit lowered the GPU's clock"
        return Candidate(ruled_out_reason=reason)
    if not (seen.probed and seen.probed.device):
        lowered = f"The GPU's clock was up to {low_by.max():.0%} low."
        return Candidate(warning=f"{lowered} The probe shows what that costs.")
    bits = int(np.bitwise_or.reduce(fixable_reasons(run)[held]))
    reasons = " and ".join(dict.fromkeys(n for bit, n in THROTTLE_REASONS.items() if bits & bit))
    clock, most = (run.column(Gpu, n)[held].mean() for n in ("sm_clock_mhz", "max_sm_clock_mhz"))
    return Candidate(
        f"In {held.mean():.0%} of the readings the GPU ran at {clock:.0f} of "
        f"{most:.0f} MHz, because of {reasons}.",
        f"{_ADVICE} The prediction takes kernels to scale with the clock.",
        ruled_out_reason=f"the clock was lowered by {reasons}, which cost {share:.0%}",
        uncertainty=lambda gain: replace(gain, low=min(gain.low, 1.0)),
        culprit=f"the GPU, because of {reasons}",
    )


def detect_in_history(seen: HistoryEvidence) -> Candidate | None:
    if not seen.change_with(State.GPU_THROTTLED):
        return None
    host = seen.timeline.on_host
    clock, heat = HostSignal.GPU_CLOCK, HostSignal.GPU_TEMPERATURE
    evidence = (
        f"A busy GPU ran at {host.now[clock]:.0f} MHz, and normally {host.normal[clock]:.0f}."
    )
    if heat in host.now and heat in host.normal:
        evidence += (
            f" The hottest had {host.now[heat]:.0f} C, and normally {host.normal[heat]:.0f}."
        )
    return Candidate(
        evidence,
        _ADVICE,
        culprit="a GPU's clock",
    )


CAUSE = Cause(
    "gpu-throttled",
    __doc__,
    Source.PROBE,
    tested_on="**constructed readings only**",
    detectors=(detect, detect_in_history),
    states=(State.GPU_THROTTLED,),
)
