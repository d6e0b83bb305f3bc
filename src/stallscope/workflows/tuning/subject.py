"""What is to be tuned: the shape of a model's experts, and the sizes of its batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stallscope.engines.vllm import padded_batch
from stallscope.errors import InputError
from stallscope.load.checks import check_count
from stallscope.models.reading import read_model
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.model import Experts, ModelShape
from stallscope.run.probe_tables import Kernel, Step
from stallscope.run.reader import Run, read_run
from stallscope.run.stored import command_of
from stallscope.run.trace_reader import TraceRun, is_trace_run, read_trace_run
from stallscope.run.tuning import Shape
from stallscope.timeline.trace.floors import ranks_of
from stallscope.timeline.trace.names import Family as KernelFamily
from stallscope.timeline.trace.names import family_of, label_of
from stallscope.tuning.dense import Matrix, matrices_of
from stallscope.tuning.families import FAMILIES, NAMES
from stallscope.tuning.families.family import FP8_BLOCKS, MXFP4, PLAIN, Family

_USUAL_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MOST_SIZES, _MOST_TOKENS = 32, 2**15
_SIZES_OF_A_RUN, _MOST_IN_A_GRAPH = 5, 1024
_FP8_BLOCK_SCALES = 4 / 128**2


@dataclass(frozen=True)
class Subject:
    family: Family
    shape: Shape
    tokens: tuple[int, ...]
    dense: tuple[Matrix, ...]


@dataclass(frozen=True)
class _Seen:
    """In a model or a run. `kernels` are those of the experts, if a run recorded any."""

    model: ModelShape
    ranks: int
    tokens: list[int]
    kernels: list[str]


def subject_of(source: str, tokens: Sequence[int] | None, ranks: int | None) -> Subject:
    """`source` names a model, or a run that knows its model."""
    check_count("tensor-parallel", ranks, 1, 1024)
    if tokens is not None and not (
        0 < len(tokens) <= _MOST_SIZES and all(1 <= count <= _MOST_TOKENS for count in tokens)
    ):
        raise InputError(f"--tokens takes up to {_MOST_SIZES} sizes from 1 to {_MOST_TOKENS:,}")
    is_run = source and Path(source, MANIFEST_FILE).is_file()
    seen = _seen_in(Path(source)) if is_run else _Seen(read_model(source, hub=True), 1, [], [])
    model, ran, ranks = seen.model, seen.kernels, ranks or seen.ranks or 1
    shape = _shape_of(model, ranks)
    for family in FAMILIES:
        if shape.weights in family.weights:
            if ran and not any(family.name in name for name in ran):
                raise InputError(
                    f"the experts of this run ran in {label_of(ran[0])}, which is not known; "
                    f"{NAMES} are"
                )
            sizes = tuple(sorted(set(tokens or seen.tokens or _USUAL_TOKENS)))
            return Subject(family, shape, sizes, matrices_of(model, ranks))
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


def _seen_in(path: Path) -> _Seen:
    run: Run | TraceRun
    if is_trace_run(path):
        run = read_trace_run(path)
        model, ranks, tokens = run.manifest.question.model, ranks_of(run), []
    elif command_of(path) in (None, "diagnose", "bench"):
        run = read_run(path)
        model, ranks = run.manifest.model, run.manifest.server.tensor_parallel
        tokens = _sizes_in(run)
    else:
        raise InputError(
            f"{path} is no run of diagnose or trace; to go on with a search, use --out"
        )
    if model is None:
        raise InputError(f"the run {path} does not know its model; give the model in its place")
    names = run.names(Kernel, "name")[1]
    kernels = [name for name in names if family_of(name, False) is KernelFamily.EXPERTS]
    return _Seen(model, ranks, tokens, kernels)


def _sizes_in(run: Run) -> list[int]:
    """Those of most of its steps, and the smaller ones that a less busy server has."""
    seen = (run.column(Step, "prefill_tokens") + run.column(Step, "decode_tokens")).tolist()
    seen = seen or [stage.concurrency or 0 for stage in run.manifest.workload.stages]
    padded = Counter(padded_batch(tokens) for tokens in seen if 0 < tokens <= _MOST_IN_A_GRAPH)
    usual = [tokens for tokens, _ in padded.most_common(_SIZES_OF_A_RUN)]
    return usual + [tokens for tokens in _USUAL_TOKENS if tokens < max(usual, default=0)]
