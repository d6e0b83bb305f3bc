"""The request classes of a load: one from the options, or several from a mixture."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from stallscope.errors import InputError, errors_at
from stallscope.load.checks import MAX_REQUESTS, check_count
from stallscope.load.datasets.bodies import checked_fields
from stallscope.load.datasets.entries import Entry
from stallscope.load.datasets.reader import Dataset, read_dataset
from stallscope.load.lengths import Lengths, parse_lengths
from stallscope.load.matching import compare_prompts, have_text_in_common
from stallscope.load.options import Load, parse_image_size
from stallscope.load.toml import plain_keys, read_toml
from stallscope.run.manifest import RequestClass
from stallscope.run.tables import PromptMatch

_MAX_CLASSES = 32
_MAX_NAME = 64
_CLASS_OPTIONS = (
    *("model", "endpoint", "input_tokens", "output_tokens", "prefix_tokens", "prefixes"),
    *("turns", "think_time", "dataset", "column", "extra_body"),
    *("stream", "inputs", "images", "image_size"),
)
_DEFAULT_INPUTS = {"embeddings": 1, "rerank": 10}


@dataclass(frozen=True)
class Source:
    """A request class and the data for its requests. Only `spec` is stored in the run."""

    spec: RequestClass
    extra_body: dict[str, Any]
    dataset: Dataset | None

    @cached_property
    def input_tokens(self) -> Lengths:
        return parse_lengths("input-tokens", self.spec.input_tokens)

    @cached_property
    def output_tokens(self) -> Lengths | None:
        given = self.spec.output_tokens
        return None if given is None else parse_lengths("output-tokens", given)

    @cached_property
    def matches(self) -> list[PromptMatch]:
        """Empty unless the dataset's prompts have enough in common for a cache to matter."""
        matches = compare_prompts(self.dataset.entries, self.spec.name) if self.dataset else []
        return matches if have_text_in_common(matches) else []

    @property
    def shares(self) -> bool:
        """Whether prompts share prefixes on purpose."""
        blocks = self.dataset is not None and self.dataset.block_tokens is not None
        return self.spec.prefix_tokens > 0 or self.spec.turns > 1 or blocks or bool(self.matches)

    def streams(self, entry: Entry) -> bool:
        return self.spec.stream and entry.streamed and (entry.body or {}).get("stream") is not False

    @cached_property
    def streamed_share(self) -> float:
        return fmean(map(self.streams, self.dataset.entries if self.dataset else [Entry()]))


def read_sources(load: Load) -> tuple[Source, ...]:
    if load.mix is None:
        return (_source("", load),)
    if isinstance(load.mix, Mapping):
        origin, classes, folder = "the mix", load.mix, Path()
    else:
        origin, classes, folder = str(load.mix), read_toml(Path(load.mix)), Path(load.mix).parent
    if not 1 <= len(classes) <= _MAX_CLASSES:
        raise InputError(f"{origin} must have 1 to {_MAX_CLASSES} classes, each a [table]")
    sources = []
    for name, options in classes.items():
        with errors_at(f"{origin}, class {name[:_MAX_NAME]!r}"):
            sources.append(_class_source(name, options, load, folder))
    return tuple(sources)


def _class_source(name: str, given: object, load: Load, folder: Path) -> Source:
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise InputError(f"a name must have 1 to {_MAX_NAME} printable characters")
    if not isinstance(given, Mapping):
        raise InputError(f"it must be a table; write [{name}] above its options")
    options = plain_keys(given)
    weight, requests = options.pop("weight", 1), options.pop("requests", None)
    if type(weight) not in (int, float) or not 0 < weight <= MAX_REQUESTS:
        raise InputError(
            f"weight must be a number above 0 and up to {MAX_REQUESTS:,}, not {weight!r}"
        )
    check_count("requests", requests, 1, MAX_REQUESTS)
    if unknown := sorted(options.keys() - set(_CLASS_OPTIONS)):
        raise InputError(
            f"no option is called {unknown[0]!r}; there are weight, requests, "
            f"{', '.join(_CLASS_OPTIONS)}. Sampling options go in extra_body"
        )
    if isinstance(options.get("dataset"), str):
        options["dataset"] = folder / options["dataset"]
    if isinstance(options.get("extra_body"), Mapping):
        options["extra_body"] = {**(load.extra_body or {}), **options["extra_body"]}
    return _source(name, dataclasses.replace(load, **options), weight, requests)


def _source(name: str, load: Load, weight: float = 1, requests: int | None = None) -> Source:
    extra_body = checked_fields(load.extra_body or {})
    if "stream" in extra_body:
        raise InputError("--extra-body cannot set 'stream'; see --no-stream")
    inputs = load.inputs or _DEFAULT_INPUTS.get(load.endpoint, 0)
    own = {"messages", "prompt", "input", *["query", "documents"] * bool(inputs)}
    if taken := extra_body.keys() & own:
        raise InputError(f"--extra-body cannot set {min(taken)!r}; see --dataset for whole bodies")
    dataset = None
    if load.dataset is not None:
        # The warm-up takes its rows from the end, so that the stage's own stay unseen.
        needed = load.requests and (load.requests + (load.warmup or 1)) * (inputs or 1)
        replayed = load.rate is None and load.mix is None and not load.find_max_rate
        unit = load.time_unit if replayed else "none"
        dataset = read_dataset(Path(load.dataset), load.column, needed, unit, load.endpoint)
    spec = RequestClass(
        name=name,
        weight=weight,
        requests=requests,
        model=load.model,
        endpoint=load.endpoint,
        input_tokens=None if dataset else str(load.input_tokens),
        output_tokens=None if load.output_tokens is None else str(load.output_tokens),
        prefix_tokens=load.prefix_tokens,
        prefixes=load.prefixes,
        turns=load.turns,
        think_s=load.think_time,
        sampling={k: v if isinstance(v, int | float) else None for k, v in extra_body.items()},
        dataset=dataset.file if dataset else None,
        stream=load.stream and not inputs,
        inputs=inputs,
        images=load.images,
        image_size=parse_image_size(load.image_size) if load.images else None,
    )
    return Source(spec, extra_body, dataset)
