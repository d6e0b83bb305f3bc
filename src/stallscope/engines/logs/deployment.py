"""From what a log said of its model and devices to a `Deployment`."""

import re
from typing import Any

from stallscope.engines.logs.start import Start
from stallscope.run.served import Deployment

_MAX_DEVICES = 16
_TUNED_FOR = re.compile(r"device_name=([\w-]{1,60})")
# As in the reports of `collect_env` and `nvidia-smi` that people paste beside a log.
_LISTED_DEVICE = re.compile(
    r"\bGPU \d{1,2}(?:,\d{1,2}){0,16} *: ((?:NVIDIA|Tesla|AMD) [\w -]{1,60})"
    r"|\| +\d{1,2} +((?:NVIDIA|Tesla) [\w-]{1,20}(?: [\w-]{1,20}){0,6}?) +O(?:n|ff) +\|"
)
_EXPERTS = re.compile(
    r"(?i)moe|mixtral|\dx\d+b|[-._]a\d+(?:\.\d)?b|deepseek.?(?:v|r1(?!.*(?:distill|qwen)))|gpt.?oss"
    r"|kimi|glm.?(?:4\.[5-9]|[5-9])|minimax|llama.?4|jamba|dbrx|nemotron.?h|next"
)
_ACTIVE = re.compile(r"(?i)(\d{1,4}(?:\.\d)?)b[-._]a(\d{1,3}(?:\.\d)?)b")
_PARAMETERS = re.compile(r"(?i)(?<![a-z\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d)?)b(?![a-z\d])")
# Bytes of a parameter at most, with scales and the layers that stay in 16 bits.
_WIDTHS = (
    (re.compile(r"(?i)int8|fp8|w8a|q[5-8]_|8bit"), 1.3),
    (re.compile(r"(?i)awq|gptq|int4|fp4|w4a|q[1-4]_|4bit"), 0.85),
)


def add_device(where: dict[str, Any], name: str) -> None:
    plain = " ".join(re.sub(r"\([^()]*\)|[^\w .+-]|_", " ", name, flags=re.ASCII).split())[:60]
    if plain and len(devices := where.setdefault("devices", {})) < _MAX_DEVICES:
        devices[plain] = None


def note_device(start: Start, text: str) -> None:
    """The file of a kernel's tiles is named after the device."""
    if found := _TUNED_FOR.search(text):
        add_device(start.noted, found[1])


def listed_device(text: str) -> str | None:
    found = ("GPU " in text or "| " in text) and _LISTED_DEVICE.search(text, 0, 400)
    return (found[1] or found[2]) if found else None


def note_experts(start: Start, text: str) -> None:
    if _EXPERTS.search(text):
        start.deployed["has_experts"] = True


def deployment_of(start: Start) -> Deployment:
    """What a start says itself goes before what the log says of its machine."""
    noted, tokens = start.noted, start.tally.tokens
    name = noted.get("model", "").rstrip("/")[-200:]
    devices = tuple(noted.get("devices") or start.machine.get("devices", ()))
    platform = start.machine.get("platform") or ("gpu" if devices else None)
    fields: dict[str, Any] = {"platform": platform, "devices": devices} | start.deployed
    if noted.get("n_expert", 0) > 1 or _EXPERTS.search(name):
        fields["has_experts"] = True
    elif "n_expert" in noted or (start.opened and "held_gib" in noted):
        fields.setdefault("has_experts", False)
    if active := _ACTIVE.search(name):
        fields["active_share"] = min(float(active[2]) / max(float(active[1]), 0.1), 1)
    elif noted.get("n_expert") and noted.get("n_expert_used"):
        fields["active_share"] = min(noted["n_expert_used"] / noted["n_expert"], 1)
    if not fields.get("weight_bytes"):
        named = _bytes_by_name(name, noted.get("quantisation", ""))
        most = noted.get("bytes_at_most") or named / fields.get("tensor_parallel", 1)
        fields |= {"weight_bytes": most or None, "weights_estimated": bool(most)}
    if tokens["drafted"]:
        fields["accepted_share"] = min(tokens["accepted"] / tokens["drafted"], 1)
    return Deployment(**fields)


def _bytes_by_name(path: str, quantisation: str) -> float:
    name = path.rpartition("/")[2]
    billions = (int(times or 1) * float(size) for times, size in _PARAMETERS.findall(name))
    width = next((width for words, width in _WIDTHS if words.search(f"{name} {quantisation}")), 2.3)
    return max(billions, default=0) * 1e9 * width
