"""The settings that can account for an excess in the steps, by how well each fits it."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from stallscope.engines.catalogue import engine_named
from stallscope.engines.defaults import differing, same_value
from stallscope.engines.fields import group_fields
from stallscope.engines.option_kinds import Kind, can_move, is_native, kind_of, words_of
from stallscope.run.manifest import Option
from stallscope.run.model import ModelShape
from stallscope.run.reader import Run
from stallscope.timeline.costs.expected import Expectation

# A suspect with this score is likely enough for a smaller excess to count.
_LIKELY = 2.0

_SCORES = {
    **dict.fromkeys((Kind.OFFLOAD, Kind.KV_TRANSFER, Kind.GRAMMAR), 3.0),
    **dict.fromkeys((Kind.DEBUG, Kind.SAMPLING, Kind.ATTENTION, Kind.MATMUL, Kind.GRAPHS), 2.0),
    **dict.fromkeys((Kind.OTHER, Kind.CHUNKS, Kind.SCHEDULING), 1.0),
}
_IN_DECODE = (Kind.SAMPLING, Kind.GRAMMAR)
_ON_HOST = (*_IN_DECODE, Kind.DEBUG)
_ON_DEVICE = (Kind.ATTENTION, Kind.MATMUL, Kind.OFFLOAD)
# With fewer tokens in a step, reading the weights and the host's work outweigh a prefill's own.
# Each limit comes with the score of a step below it.
_FEW_TOKENS_ON_CPU, _FEW_TOKENS_ON_GPU = ((64, 4.0), (256, 2.0)), ((1024, 4.0),)
# No step of llama.cpp holds more tokens than this.
_CONTEXT = "ctx-size"
_NORMAL_EXCESS = 0.2
_TOO_COMMON = {
    *("enable", "disable", "model", "config", "cache", "batch", "torch", "layer", "layers"),
    *("vllm", "sglang", "worker", "engine"),
}


@dataclass(frozen=True)
class Suspect:
    """`option` is None for one that no flag or variable undoes."""

    label: str
    kind: Kind
    score: float
    option: Option | None = None


# Spinning looks like work, so only a part of it was booked.
SPINNING = Suspect("threads that spin", Kind.CAPACITY, 3.5)


@dataclass(frozen=True)
class Symptoms:
    """Where an excess lies. What is None was not seen.

    `cleared` are the kinds whose code the stacks would have shown, and `hot` the functions that
    they did show. `attention` is that term's share of the excess.
    """

    decode: float
    prefill: float
    prompt_tokens: float
    sequences: float
    on_gpu: bool
    on_device: bool | None = None
    attention: float | None = None
    over_link: bool | None = None
    cleared: Collection[Kind] = ()
    hot: str = ""
    fields_tried: bool = False
    oversubscribed: bool = False


def changed_in(run: Run) -> tuple[Option, ...]:
    """A run from before all options were recorded has those of its settings."""
    server = run.manifest.server
    if server.options is not None:
        return server.options
    engine = engine_named(server.engine)
    flags = {flag: name for flag, name in engine.flags.items() if flag.startswith("--")}
    given = {flag: server.settings[name] for flag, name in flags.items() if name in server.settings}
    given |= {one.name: "1" for one in server.in_effect if one.may_slow and one.name.isupper()}
    return tuple(differing(engine, given))


def changed_of_kind(run: Run, kind: Kind) -> list[Option]:
    return [one for one in changed_in(run) if can_move(one.name, one.value, kind)]


def rank_suspects(run: Run, expectation: Expectation, seen: Symptoms) -> list[Suspect]:
    """The likeliest first. What the healthy reference has too cannot account for an excess."""
    manifest = run.manifest
    logged = (*(manifest.log.settings if manifest.log else ()), *manifest.server.in_effect)
    slowing = {one.name for one in logged if one.may_slow}
    own = [one for one in changed_in(run) if str(one) not in expectation.reference.options]
    found = _of_options(own, slowing, expectation.model, seen)
    kinds = {one.kind for one in found}
    for setting in logged:
        kind = kind_of(setting.name)
        # A variable is among the options already.
        if setting.may_slow and kind in {*_ON_DEVICE} - kinds and not setting.name.isupper():
            found.append(Suspect(f"{setting.name} {setting.in_effect}", kind, _SCORES[kind] + 0.5))
    found += [*_weights(expectation), *([] if seen.fields_tried else _fields(run))]
    if seen.over_link and not any(one.kind in (Kind.OFFLOAD, Kind.KV_TRANSFER) for one in found):
        found.append(Suspect("weights in the host's memory", Kind.OFFLOAD, _SCORES[Kind.OFFLOAD]))
    if seen.oversubscribed:
        found.append(SPINNING)
    return _ranked(found, seen)


def rank_options(
    options: Sequence[Option], model: ModelShape | None, seen: Symptoms
) -> list[Suspect]:
    """Where another server is the reference, these are all in which the two differ."""
    return _ranked(_of_options(options, (), model, seen), seen)


def _of_options(
    options: Sequence[Option], slowing: Collection[str], model: ModelShape | None, seen: Symptoms
) -> list[Suspect]:
    return [
        Suspect(str(one), _kind(one, seen), _first_score(one, slowing, seen), one)
        for one in options
        if not model or _can_act(one, model)
    ]


def _ranked(found: Sequence[Suspect], seen: Symptoms) -> list[Suspect]:
    scored = (replace(one, score=one.score * _fit(one, seen)) for one in found)
    return sorted((one for one in scored if one.score > 0), key=lambda one: -one.score)


def likeliest(suspects: Sequence[Suspect]) -> list[Suspect]:
    """Those with the highest score, if that is likely enough to name them."""
    return [one for one in suspects if one.score == suspects[0].score >= _LIKELY]


def _can_act(option: Option, model: ModelShape) -> bool:
    """Not if it names a part that the model lacks."""
    parts = {
        "swa": any(group.window_tokens for group in model.attention),
        "mla": any(group.latent_width for group in model.attention),
        "moe": model.experts,
        "mamba": model.state_bytes,
    }
    return all(parts.get(word, True) for word in words_of(option.name).split("-"))


def _splits_prompts(option: Option, seen: Symptoms) -> bool:
    value = option.value or ""
    return value.isdecimal() and 0 < int(value) < seen.prompt_tokens / 2


def _kind(option: Option, seen: Symptoms) -> Kind:
    is_chunk = words_of(option.name) == _CONTEXT and _splits_prompts(option, seen)
    if can_move(option.name, option.value, Kind.GRAPHS):
        return Kind.GRAPHS
    return Kind.CHUNKS if is_chunk else kind_of(option.name)


def _first_score(option: Option, slowing: Collection[str], seen: Symptoms) -> float:
    kind, value = _kind(option, seen), option.value or ""
    if kind is Kind.CHUNKS and value.isdecimal():
        limits = _FEW_TOKENS_ON_GPU if seen.on_gpu else _FEW_TOKENS_ON_CPU
        fits = _splits_prompts(option, seen) and seen.prefill >= seen.decode / 2
        return fits * next((score for few, score in limits if int(value) < few), 1.5)
    # Most likely the engine would have turned it on too.
    if option.default == "auto" and same_value(value or "0", "1"):
        return _SCORES[Kind.OTHER]
    words = set(re.split(r"[\W_]+", f"{words_of(option.name)} {value}".lower())) - _TOO_COMMON
    in_stacks = any(len(word) > 3 and word in seen.hot for word in words)
    return _SCORES.get(kind, 0.0) + (option.name in slowing) + 1.5 * in_stacks


def _fit(one: Suspect, seen: Symptoms) -> float:
    """Above 1 where the excess lies just where this kind acts, and below where it does not."""
    kind, fit = one.kind, 1.0
    if kind in seen.cleared and not is_native(one.label):
        return 0.0
    if kind in (Kind.OFFLOAD, Kind.GRAPHS) and not seen.on_gpu:
        return 0.0
    # Where the device was timed, launching kernel by kernel is booked already.
    if kind is Kind.GRAPHS and (seen.on_device is not None or _has_graphs(one, seen)):
        return 0.0
    if kind in (*_IN_DECODE, Kind.GRAPHS) and seen.prefill > seen.decode:
        fit *= 0.4
    # What the host adds to every step shows most in the shortest.
    if kind is Kind.DEBUG and seen.decode < _NORMAL_EXCESS:
        fit *= 0.4
    if seen.on_device is not None and kind in (_ON_HOST if seen.on_device else _ON_DEVICE):
        fit *= 0.4
    if seen.over_link and kind in (Kind.OFFLOAD, Kind.KV_TRANSFER):
        fit *= 2
    if seen.attention is not None and kind is Kind.ATTENTION:
        # A prefill's attention was not timed apart.
        fit *= 1.6 if seen.attention >= 0.5 else 1.0 if seen.prefill > seen.decode else 0.7
    return fit


def _has_graphs(one: Suspect, seen: Symptoms) -> bool:
    """A limit on the size of graphs does nothing to a batch below it."""
    value = (one.option and "size" in one.label and one.option.value) or ""
    return value.isdecimal() and int(value) >= seen.sequences


def _weights(expectation: Expectation) -> Iterator[Suspect]:
    dense, usual = expectation.model.dense, expectation.reference.weight_bits
    bits = int(dense.bits_per_parameter + 0.25)
    if usual and bits != usual:
        label = f"the model's {bits}-bit weights, where the reference has {usual}"
        yield Suspect(label, Kind.MATMUL, _SCORES[Kind.MATMUL] + 0.5)


def _fields(run: Run) -> Iterator[Suspect]:
    names = {name for spec in run.manifest.workload.classes for name in spec.sampling}
    for group in group_fields(names):
        if (kind := kind_of(min(group))) in _IN_DECODE:
            label = f"the request field {' and '.join(sorted(group))}"
            yield Suspect(label, kind, _SCORES[kind] if kind is Kind.GRAMMAR else 1.0)
