"""A setting is evidence only for a finding that has measured the kind of loss it can cause."""

from msgspec.structs import replace

from stallscope.diagnosis.results import Finding
from stallscope.diagnosis.startup.results import Startup
from stallscope.run.startup import Setting

_BEARS_ON = {
    "launch-bound": (
        "cuda_graphs",
        "async_scheduling",
        "CUDA_LAUNCH_BLOCKING",
        "TORCH_COMPILE_DISABLE",
        "TORCHDYNAMO_DISABLE",
        "VLLM_TRACE_FUNCTION",
    ),
    "host-sync": ("async_scheduling", "CUDA_LAUNCH_BLOCKING"),
    "prefix-cache-miss": ("prefix_caching",),
    "page-faults": ("weights_on_cpu",),
    "host-memory-bandwidth": ("weights_on_cpu", "gpu_layers", "cuda"),
}


def with_settings(findings: tuple[Finding, ...], startup: Startup | None) -> tuple[Finding, ...]:
    slow = [setting for setting in (startup.settings if startup else ()) if setting.may_slow]
    return tuple(_with_evidence(finding, slow) for finding in findings)


def _with_evidence(finding: Finding, slow: list[Setting]) -> Finding:
    said = [_say(setting) for setting in slow if setting.name in _BEARS_ON.get(finding.cause, ())]
    return replace(finding, evidence=" ".join([finding.evidence, *said]))


def _say(setting: Setting) -> str:
    if not setting.fell_back:
        return f"The server runs with {setting.name} {setting.in_effect}."
    asked = f", though {setting.asked} was asked for" if setting.asked else ""
    return f"The engine fell back to {setting.name} {setting.in_effect}{asked}."
