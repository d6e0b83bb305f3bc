"""llama-server's log. Sizes and layers are in it only from verbosity 4, or in older builds."""

from stallscope.engines.logs.rules import (
    PREFIX_CHARS,
    TIME_OF_DAY,
    Found,
    LogFormat,
    has_begun,
    pattern,
    seconds_of_day,
)
from stallscope.engines.logs.start import Line, Start
from stallscope.run.startup import Phase

_AGE = pattern(r"(?<![\d.])<I>\.(\d\d)\.(\d{3})\.(\d{3}) (?:[DIWE] )?")
# Older builds write no timestamps, so a message is found by its first word and timed by its
# collector's prefix.
_FIRST_WORD = pattern(
    r"\b(?:srv |slot |main: |system_info: |print_info: |load_tensors: |llm_load_|llama_\w{1,30}: "
    r"|common_\w{1,30}: |ggml_cuda_init: |warning: no usable|(?:prompt )?eval time =)"
)
_COLLECTED = pattern(rf"\d{{4}}-\d\d-\d\d[T ]{TIME_OF_DAY}")
_UNIT_BYTES = {"MiB": 2**20, "GiB": 2**30}


def _split(text: str) -> Line | None:
    if age := _AGE.search(text, 0, PREFIX_CHARS):
        age_s = int(age[1]) * 60 + float(f"{age[2]}.{age[3]}{age[4]}")
        return Line(text[age.end() :].lstrip(), age_s, since_launch=True)
    if not (word := _FIRST_WORD.search(text, 0, PREFIX_CHARS)):
        return None
    collected = _COLLECTED.search(text, 0, word.start())
    return Line(text[word.start() :], seconds_of_day(collected) if collected else None)


def _finish(start: Start) -> None:
    start.phase(Phase.WEIGHT_LOAD, start.between("loading", "loaded"))
    start.phase(Phase.WARM_UP, start.between("warming", "slots"))


LOG = LogFormat("llama.cpp", _split, _finish)
LOG.falls_back("gpu_layers", "0", r"warning: no usable GPU found", begins=has_begun)
LOG.falls_back(
    "cuda", "off", r"ggml_cuda_init: failed to initialize", begins=has_begun, distinctive=False
)


@LOG.on(r"system_info: n_threads = <I>", begins=has_begun, distinctive=False)
def _opening(start: Start, found: Found) -> None:
    start.opened = True
    start.uses("threads", str(int(found[1])))


@LOG.on(
    r"(?:common|llama)_(?:params_fit|fit_params)\w{0,9}: (?:projected to use <I> MiB of (host))?"
)
def _fitting(start: Start, found: Found) -> None:
    """Fitting the parameters logs a dry run of the load, without weights. The real one follows."""
    if "warming" not in start.marks_s and "slots" not in start.marks_s:
        start.marks_s.pop("loading", None)
        start.marks_s.pop("loaded", None)
        start.mark("loading")
        if found[2]:
            start.facts["weight_bytes_at_most"] = float(int(found[1]) * 2**20)


@LOG.on(r"(?:print_info: file|llm_load_print_meta: model) size += <N> ([MG]iB)", distinctive=False)
def _size(start: Start, found: Found) -> None:
    start.facts.setdefault("weight_bytes", float(found[1]) * _UNIT_BYTES[found[2]])


@LOG.on(r"(?:llm_)?load_tensors: offloaded <I>/<I> layers to GPU", distinctive=False)
def _layers(start: Start, found: Found) -> None:
    # What comes after the warm-up is a draft model's.
    if "warming" not in start.marks_s:
        on_gpu, layers = int(found[1]), int(found[2])
        start.uses("gpu_layers", f"{on_gpu}/{layers}", slow=on_gpu < layers)


@LOG.on(r"\w{1,30}: Flash Attention was auto, set to (en|dis)abled", distinctive=False)
def _flash_attention(start: Start, found: Found) -> None:
    start.uses("flash_attention", "on" if found[1] == "en" else "off", fell_back=found[1] != "en")


@LOG.on(r"common_init_from_params: warming up the model", distinctive=False)
def _warming(start: Start, found: Found) -> None:
    start.mark("loaded")
    start.mark("warming")


@LOG.on(r"srv +\w{1,20}: initializing slots, n_slots = <I>")
def _slots(start: Start, found: Found) -> None:
    start.mark("loaded")
    start.mark("slots")
    start.uses("slots", str(int(found[1])))


@LOG.on(
    r"(?:slot print_timing: [^|]{1,20}\|[^|]{1,20}\| +)?(prompt )?eval time = +<N> ms / +<I> tok"
)
def _timing(start: Start, found: Found) -> None:
    add = start.tally.prefill if found[1] else start.tally.decode
    add(float(found[2]) / 1000, int(found[3]))


LOG.answers(r"(?:srv +)?\w{1,20}: model loaded")
LOG.marks(r"srv +load_model: loading model", "loading")
LOG.marks(
    r"llama_(?:context|new_context_with_model|init_from_model): ", "loaded", distinctive=False
)
