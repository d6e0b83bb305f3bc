"""llama-server's log. Sizes and layers are in it only from verbosity 4, or in older builds."""

from stallscope.engines.logs.deployment import add_device, note_experts
from stallscope.engines.logs.rules import (
    PREFIX_CHARS,
    TIME_OF_DAY,
    Found,
    LogFormat,
    has_begun,
    note_count,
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
    r"|common_\w{1,30}: |ggml_\w{1,30}: |warning: no usable|(?:prompt )?eval time =|Device \d+: "
    r"|build(?:_info)?: |draft acceptance|system info: )"
)
_COLLECTED = pattern(rf"(?:\d{{4}}-\d\d-\d\d[T ]|^\S{{1,9}} +\d\d? ){TIME_OF_DAY}")
UNIT_BYTES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SLOT = r"slot +\S{1,20}: id +<I> \| task -?\d{1,9} \| *"
# Up to this part of a model that is wholly on a GPU may be its embedding table.
_MOST_EMBEDDING = 0.35


def split(text: str) -> Line | None:
    if age := _AGE.search(text, 0, PREFIX_CHARS):
        age_s = int(age[1]) * 60 + float(f"{age[2]}.{age[3]}{age[4]}")
        return Line(text[age.end() :].lstrip(), age_s, since_launch=True)
    if not (word := _FIRST_WORD.search(text, 0, PREFIX_CHARS)):
        return None
    collected = _COLLECTED.search(text, 0, word.start())
    return Line(text[word.start() :], seconds_of_day(collected) if collected else None)


def finish(start: Start) -> None:
    start.phase(Phase.WEIGHT_LOAD, start.between("loading", "loaded"))
    start.phase(Phase.WARM_UP, start.between("warming", "slots"))
    start.slots.close(start.tally)
    on_gpu, layers = start.noted.get("layers", (0, 0))
    machine, deployed = start.machine, start.deployed
    buffers = start.noted.get("buffers", {})
    on_host = sum(
        size for name, size in buffers.items() if name.startswith("CPU") or "Host" in name
    )
    if on_gpu or start.noted.get("devices") or machine.get("devices"):
        deployed["platform"] = "gpu"
    if whole := sum(buffers.values()):
        deployed.setdefault("weight_bytes", whole)
    if layers and deployed.get("platform") == "gpu":
        # The last layer is the output's, and the first tokens' embedding is always on the host.
        deployed["host_share"] = max(1 - on_gpu / layers, 0)
        if on_gpu >= layers - 1 and whole and on_host > _MOST_EMBEDDING * whole:
            # A mapped buffer may span the whole file.
            unsure = on_gpu >= layers or "unmapped" not in start.noted
            deployed |= {"host_share": on_host / whole, "host_share_unsure": unsure}
    elif "cuda" in start.settings and "platform" not in deployed:
        deployed |= {"platform": "gpu", "host_share": 1.0}


LOG = LogFormat("llama.cpp", split, finish)
LOG.falls_back("gpu_layers", "0", r"warning: no usable GPU found", begins=has_begun)
LOG.falls_back(
    "cuda", "off", r"ggml_cuda_init: failed to initialize", begins=has_begun, distinctive=False
)


@LOG.on(
    r"system_info: n_threads = <I>(?: \(n_threads_batch = <I>\))?(?: / <I>)?",
    begins=has_begun,
    distinctive=False,
)
def _opening(start: Start, found: Found) -> None:
    start.opened = True
    start.uses("threads", str(int(found[1])))
    note_count(start, "threads", found[1])
    note_count(start, "prefill_threads", found[2] or found[1])
    note_count(start, "cpus", found[3] or "")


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
    if found[2]:
        start.machine["platform"], start.noted["bytes_at_most"] = "cpu", int(found[1]) * 2**20


@LOG.on(r"(?:print_info: file|llm_load_print_meta: model) size += <N> ([MG]iB)", distinctive=False)
def _size(start: Start, found: Found) -> None:
    start.facts.setdefault("weight_bytes", float(found[1]) * UNIT_BYTES[found[2]])
    start.deployed["weight_bytes"] = start.facts["weight_bytes"]


@LOG.on(r"(?:llm_)?load_tensors: offloaded <I>/<I> layers to GPU")
def _layers(start: Start, found: Found) -> None:
    note_layers(start, int(found[1]), int(found[2]))


def note_layers(start: Start, on_gpu: int, layers: int) -> None:
    if "draft" not in start.noted:
        start.uses("gpu_layers", f"{on_gpu}/{layers}", slow=on_gpu < layers)
        start.noted |= {"layers": (on_gpu, layers), "buffers": {}}


@LOG.states(r"(?:llm_)?load_tensors: +(\w{1,30}) (?:model )?buffer size = +<N> (MiB)")
def note_buffer(start: Start, found: Found) -> None:
    if "draft" not in start.noted and len(buffers := start.noted.setdefault("buffers", {})) < 99:
        buffers[found[1]] = buffers.get(found[1], 0) + float(found[2]) * UNIT_BYTES[found[3]]


@LOG.states(r"srv +\w{1,20}: loading draft model")
def _draft_model(start: Start, found: Found) -> None:
    """What follows is of that model, as is what comes after the warm-up."""
    start.noted["draft"] = True


@LOG.states(r"(?:print_info|llm_load_print_meta): (n_expert(?:_used)?) += <I>")
def _experts(start: Start, found: Found) -> None:
    if "draft" not in start.noted:
        start.noted[found[1]] = int(found[2])


@LOG.states(r"(?:print_info|llm_load_print_meta): (?:model type|arch) += (.{1,40})")
def _architecture(start: Start, found: Found) -> None:
    note_experts(start, found[1])


@LOG.states(r"llama_\w{1,30}: using device \w{1,20} \((.{1,99}?)\)(?: \([^()]{0,20}\))? - \d+ MiB")
def _device_in_use(start: Start, found: Found) -> None:
    add_device(start.noted, found[1])


@LOG.states(
    r"Device \d{1,3}: (.{1,99}?), (?:compute capability|gfx)",
    r"ggml_vulkan: \d{1,3} = (.{1,99}?) \|",
    r"ggml_metal_\w{1,20}: (?:found device|GPU name): +(?:MTL\d )?\(?(Apple [\w ]{1,20})",
    r"- (?:CUDA|ROCm|Vulkan|SYCL|MTL|Metal)\d{0,3} *: (.{1,99}) \(\d+ MiB",
)
def _device(start: Start, found: Found) -> None:
    add_device(start.machine, found[1])


@LOG.states(r"(?:\w{1,30}: )?build(?:_info)?:? b?(\d{1,6})(?: \(|-)(\w{1,12})")
def _version(start: Start, found: Found) -> None:
    start.machine["version"] = f"b{found[1]}-{found[2]}"


@LOG.states(r"llama_\w{1,30}: n_u?batch += <I>")
def _step_tokens(start: Start, found: Found) -> None:
    """The second of the two is never the larger."""
    note_count(start, "step_tokens", found[1])


@LOG.on(r"\w{1,30}: Flash Attention was auto, set to (en|dis)abled", distinctive=False)
def _flash_attention(start: Start, found: Found) -> None:
    start.uses("flash_attention", "on" if found[1] == "en" else "off", fell_back=found[1] != "en")


@LOG.on(r"common_init_from_params: warming up the model", distinctive=False)
def _warming(start: Start, found: Found) -> None:
    start.mark("loaded")
    start.mark("warming")
    start.noted["draft"] = True


@LOG.on(r"srv +\w{1,20}: initializing slots, n_slots = <I>")
def _slots(start: Start, found: Found) -> None:
    start.mark("loaded")
    start.mark("slots")
    start.uses("slots", str(int(found[1])))
    note_count(start, "slots", found[1])


@LOG.on(r"srv +load_model: loading model(?: '([^']{1,999})')?")
def _loading(start: Start, found: Found) -> None:
    start.mark("loading")
    start.noted["model"] = found[1] or ""


@LOG.on(
    rf"(?:{_SLOT}|llama_\w{{1,30}}: +)?(prompt )?eval time = +<N> ms / +<I> (?:tok|runs)",
)
def _timing(start: Start, found: Found) -> None:
    slot = start.slots.at(found[1])
    seconds, tokens = float(found[3]) / 1000, int(found[4])
    if found[2]:
        start.slots.prefilled(slot, seconds, tokens, start.tally)
    else:
        start.slots.decoded(slot, seconds, tokens, start.now_s, start.tally)


@LOG.on(rf"(?:{_SLOT})?draft acceptance.{{1,30}}\( *<I> accepted / +<I> generated")
def _drafts(start: Start, found: Found) -> None:
    start.tally.tokens.update(accepted=int(found[2]), drafted=int(found[3]))


@LOG.on(_SLOT)
def _slot(start: Start, found: Found) -> None:
    message = found.string[found.end() :]
    if message.startswith("forcing full prompt"):
        start.deployed["no_rollback"] = True
    start.slots.note(start.slots.at(found[1]), message, start.now_s, start.tally)


@LOG.on(r"srv +params_from_: Chat format")
def _arrived(start: Start, found: Found) -> None:
    start.slots.arrive(start.now_s)


@LOG.on(r"srv +\S{1,20}: all slots are idle")
def _idle(start: Start, found: Found) -> None:
    start.slots.idle()


@LOG.on(
    r"llama_(?:context|new_context_with_model|init_from_model): (?:n_ctx += <I>)?",
    distinctive=False,
)
def _context(start: Start, found: Found) -> None:
    start.mark("loaded")
    if "draft" not in start.noted:
        note_count(start, "context_tokens", found[1] or "")


LOG.answers(r"(?:srv +)?\w{1,20}: model loaded")
