"""What is to be tuned: the shape of a model's experts, and the sizes of its batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stallscope.engines.vllm import padded_batch
from stallscope.errors import InputError
from stallscope.models.reading import read_model
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.model import Experts, ModelShape
from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run, read_run
from stallscope.run.trace_reader import is_trace_run, read_trace_run
from stallscope.run.tuning import Shape
from stallscope.tuning.families import FAMILIES, NAMES
from stallscope.tuning.families.family import FP8_BLOCKS, MXFP4, PLAIN, Family

_USUAL_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MOST_SIZES, _MOST_TOKENS = 32, 2**15
_SIZES_OF_A_RUN = 8
_FP8_BLOCK_SCALES = 4 / 128**2


@dataclass(frozen=True)
class Subject:
    family: Family
    shape: Shape
    tokens: tuple[int, ...]


def subject_of(source: str, tokens: Sequence[int] | None, ranks: int | None) -> Subject:
    """`source` names a model, or a run that knows its model."""
    if ranks is not None and not (isinstance(ranks, int) and 1 <= ranks <= 1024):
        raise InputError("--tensor-parallel must be a whole number from 1 to 1024")
    if tokens is not None and not (
        0 < len(tokens) <= _MOST_SIZES and all(1 <= count <= _MOST_TOKENS for count in tokens)
    ):
        raise InputError(f"--tokens takes up to {_MOST_SIZES} sizes from 1 to {_MOST_TOKENS:,}")
    model: ModelShape | None
    if not (source and Path(source, MANIFEST_FILE).is_file()):
        model = read_model(source, hub=True)
    elif is_trace_run(Path(source)):
        traced = read_trace_run(Path(source)).manifest
        model = traced.question.model
        ranks = ranks or max((one.world_size or 1 for one in traced.processes), default=1)
    else:
        run = read_run(Path(source))
        model, ranks = run.manifest.model, ranks or run.manifest.server.tensor_parallel
        tokens = tokens or _sizes_in(run)
    if model is None:
        raise InputError(f"the run {source} does not know its model; give the model in its place")
    shape = _shape_of(model, ranks or 1)
    for family in FAMILIES:
        if shape.weights in family.weights:
            return Subject(family, shape, tuple(sorted(set(tokens or _USUAL_TOKENS))))
    raise InputError(
        f"its experts have {shape.weights} weights, whose kernel is not known; {NAMES} are, for "
        "16-bit weights, FP8 in blocks of 128, and the MXFP4 of gpt-oss"
    )


def _shape_of(model: ModelShape, ranks: int) -> Shape:
    if not (experts := model.experts):
        raise InputError(
            f"this {model.architecture} has no experts, and only their {NAMES} can be tuned"
        )
    if not (experts.hidden_width and experts.inner_width):
        raise InputError("the widths of its experts are not known; give the model's config.json")
    if experts.inner_width % ranks:
        raise InputError(f"experts of width {experts.inner_width} do not split among {ranks} GPUs")
    widths = experts.hidden_width, experts.inner_width // ranks
    return Shape(experts.count, experts.per_token, *widths, _kind(model, experts))


def _kind(model: ModelShape, experts: Experts) -> str:
    weights = experts.weights
    if weights.packed_parameters < weights.plain_parameters:
        return PLAIN
    bits = round(8 * weights.packed_bytes / weights.packed_parameters)
    scales = weights.scale_bytes / weights.packed_parameters / _FP8_BLOCK_SCALES
    if bits == 4 and model.architecture == "gpt_oss":
        return MXFP4
    return FP8_BLOCKS if bits == 8 and 0.45 < scales < 1.1 else f"{bits}-bit"


def _sizes_in(run: Run) -> list[int]:
    """Where most of its steps were."""
    decoding = run.column(Step, "prefill_tokens") == 0
    seen = run.column(Step, "decode_tokens")[decoding].tolist()
    seen = seen or [stage.concurrency or 0 for stage in run.manifest.workload.stages]
    padded = Counter(padded_batch(tokens) for tokens in seen if tokens > 0)
    usual = [min(tokens, _MOST_TOKENS) for tokens, _ in padded.most_common(_SIZES_OF_A_RUN)]
    # A server that is less busy runs the smaller ones.
    return usual + [tokens for tokens in _USUAL_TOKENS if tokens < max(usual, default=0)]
