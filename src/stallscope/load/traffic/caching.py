"""Keeps a request from reusing what it should not find in the server's prefix cache."""

import hashlib
from dataclasses import dataclass, field

from stallscope.engines.engine import Engine
from stallscope.load.mix import Source
from stallscope.load.plan import Plan
from stallscope.load.words import Words

_PREFIX_WORDS = 4


@dataclass(frozen=True)
class Isolation:
    """Request fields where the engine has them; otherwise `prefix` goes before the prompt."""

    fields: dict[str, object] = field(default_factory=dict)
    prefix: str = ""
    # The seed of the prefix, if the server rejects the fields. Empty if none is needed.
    salt: str = ""


def isolate(plan: Plan, engine: Engine, source: Source, cycle: str, request: str) -> Isolation:
    """`cycle` names one stage's pass through a class, in which requests may share prefixes."""
    mode = plan.workload.cache
    if mode == "warm":
        return Isolation(_switch(engine, True))
    alone = mode == "cold" or not (source.shares or source.dataset)
    salt = f"{plan.nonce}/{request if alone else cycle}"
    if source.spec.endpoint == "messages" and (
        engine.cache_salt_field or engine.cache_switch_field
    ):
        # There llama.cpp ignores its field without a word, and so does vLLM 0.26.
        return Isolation({}, unique_prefix(salt))
    if engine.cache_salt_field:
        # vLLM refuses a long salt, or one with a `/`, and `cycle` holds a class's name.
        digest = hashlib.blake2s(salt.encode(errors="replace"), digest_size=16).hexdigest()
        return Isolation({engine.cache_salt_field: digest}, salt=salt)
    if engine.cache_switch_field and (alone or not source.shares):
        return Isolation(_switch(engine, False), salt=salt)
    if engine.cache_switch_field or mode == "cold":
        # Whether shared prefixes are reused is left to the server's own setting.
        return Isolation({}, unique_prefix(salt))
    return Isolation()


def unique_prefix(salt: str) -> str:
    return Words().text(_PREFIX_WORDS, salt) + " "


def describe_isolation(plan: Plan, engine: Engine) -> str:
    workload = plan.workload
    if workload.cache == "warm":
        return "warm: the prompts, or their shared prefixes, were sent once before"
    if workload.cache == "cold":
        return "cold: no request can reuse another's prompt"
    synthetic = not any(source.dataset for source in plan.sources)
    if (
        engine.cache_salt_field
        or engine.cache_switch_field
        or (synthetic and workload.seed is None)
    ):
        return "fresh: requests can reuse only what their own stage sent"
    return "unknown: an earlier run or stage may have sent these prompts; --cache cold prevents it"


def _switch(engine: Engine, allowed: bool) -> dict[str, object]:
    return {engine.cache_switch_field: allowed} if engine.cache_switch_field else {}
