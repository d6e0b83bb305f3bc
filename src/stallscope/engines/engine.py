"""The common description of an engine: its metrics, flags, request fields and advice."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from stallscope.engines.knobs import Knobs, Settings
from stallscope.engines.profiler import Profiler
from stallscope.engines.serving import Invocation, ServedModel
from stallscope.run.manifest import Server
from stallscope.run.startup import Setting
from stallscope.run.tables import Role

# Fetches a path of the server. None if the server does not offer it.
Fetch = Callable[[str], bytes | None]


class Signal(StrEnum):
    """Names in the `metrics` table. A histogram adds `.sum`, `.count` and `.le.BOUND`."""

    RUNNING = "running"
    # Waiting for a slot or for KV cache.
    WAITING = "waiting"
    # Waiting for something else: a grammar, a KV transfer, or room for a LoRA adapter.
    DEFERRED = "deferred"
    KV_USAGE = "kv_usage"
    STEPS = "steps"
    PREEMPTIONS = "preemptions"
    PROMPT_TOKENS = "prompt_tokens"
    CACHED_PROMPT_TOKENS = "cached_prompt_tokens"
    COMPUTED_PROMPT_TOKENS = "computed_prompt_tokens"
    CACHE_HIT_TOKENS = "cache_hit_tokens"
    CACHE_QUERY_TOKENS = "cache_query_tokens"
    DRAFTS = "drafts"
    DRAFT_TOKENS = "draft_tokens"
    ACCEPTED_TOKENS = "accepted_tokens"
    OUTPUT_TOKENS = "output_tokens"
    PREFILL_TOTAL_S = "prefill_total_s"
    DECODE_TOTAL_S = "decode_total_s"
    STEP_TOKENS = "step_tokens"
    CHOICES = "choices"
    QUEUE_S = "queue_s"
    PREFILL_S = "prefill_s"
    DECODE_S = "decode_s"
    TTFT_S = "ttft_s"
    TOKEN_GAP_S = "token_gap_s"
    E2E_S = "e2e_s"
    # Moving a request's KV cache from a prefill server to a decode server.
    KV_TRANSFER_S = "kv_transfer_s"
    # Decode steps, and the sum of their batch sizes.
    DECODE_STEPS = "decode_steps"
    DECODED_SEQUENCES = "decoded_sequences"
    # HTTP responses to inference requests: all, those with 429 or 5xx, and those with another 4xx.
    ANSWERS = "answers"
    FAILED_ANSWERS = "failed_answers"
    REFUSED_ANSWERS = "refused_answers"
    # Requests that an error in the engine ended, and those that it or their client aborted.
    FAILED_STREAMS = "failed_streams"
    ABORTED_STREAMS = "aborted_streams"
    # Constant while a server runs, and different for the next one.
    IDENTITY = "identity"


GAUGES = (Signal.RUNNING, Signal.WAITING, Signal.DEFERRED, Signal.KV_USAGE, Signal.IDENTITY)
# An engine lists these only from their first event on.
LAZY = (
    *(Signal.PREEMPTIONS, Signal.CACHED_PROMPT_TOKENS, Signal.CACHE_HIT_TOKENS, Signal.ANSWERS),
    *(Signal.FAILED_ANSWERS, Signal.REFUSED_ANSWERS, Signal.FAILED_STREAMS, Signal.ABORTED_STREAMS),
)


class Series:
    """The samples of some `names` whose labels match the patterns in `where`, added up.

    A label that a sample lacks is empty.
    """

    def __init__(self, signal: Signal, *names: str, **where: str) -> None:
        self.signal, self.names, self.where = signal, names, where


@dataclass(frozen=True)
class MetricNames:
    """If several `series` give one signal, the first that a page has is used."""

    series: tuple[Series, ...] = ()
    # Tells data-parallel engines apart.
    engine_label: str | None = None
    # Tell apart the ranks of one engine, each of which may report the same requests.
    rank_labels: tuple[str, ...] = ()
    # The engine refreshes its gauges only periodically.
    gauges_lag: bool = False
    # Series whose labels are the server's settings, and those of the labels that bear on its speed.
    settings_series: tuple[str, ...] = ()
    settings_labels: tuple[str, ...] = ()
    # The legends of its own Grafana dashboard, each to its query.
    legends: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.series)

    @property
    def own_names(self) -> list[str]:
        """The series whose names identify this engine."""
        return [name for series in self.series for name in series.names if ":" in name]


@dataclass(frozen=True)
class Advice:
    """The engine's own words for each step that a finding can suggest."""

    enable_metrics: str
    more_slots: str
    smaller_prefill_steps: str
    more_kv: str = "raise its size, or shorten the requests"
    fewer_threads: str = "lower the engine's number of threads (OMP_NUM_THREADS)"
    keep_resident: str = "have the engine load or lock it in memory"
    enable_prefix_cache: str = "turn prefix caching on"
    larger_prefix_cache: str = "enlarge the KV cache"
    less_speculation: str = "draft fewer tokens, or turn speculation off"
    more_connections: str = ""
    # The flag that makes it answer 503 when its queue is full.
    queue_limit: str = ""
    more_states: str = "enlarge that cache"
    all_on_gpu: str = ""
    bind_memory: str = "start it under numactl --cpunodebind=N --membind=N"
    faster_load: str = ""
    enable_compile_cache: str = ""
    # The rest is needed only for an engine that has a probe.
    start_probe: str = ""
    limit_sampling: str = ""
    keep_compile_cache: str = ""
    more_frontends: str = ""
    eager_setting: str = ""
    more_graphs: str = ""
    overlap_steps: str = ""


@dataclass(frozen=True)
class Engine:
    name: str
    advice: Advice
    # `owned_by` in /v1/models.
    owner: str | None = None
    # A route that answers 503 during the warm-up, if /v1/models answers before that ends.
    ready_path: str | None = None
    # The default port.
    port: int | None = None
    metrics: MetricNames = field(default_factory=MetricNames)
    # Start of a process name, to its role.
    roles: Mapping[str, Role] = field(default_factory=dict)
    # Command-line flags that are safe to store, to the setting's name.
    flags: Mapping[str, str] = field(default_factory=dict)
    slots_setting: str | None = None
    # Whether its number of slots is that of all data-parallel engines together.
    slots_are_total: bool = False
    # Request fields that put a count of tokens in every chunk, and that fix the answer's length.
    counting_fields: Mapping[str, object] = field(default_factory=dict)
    full_length_fields: Mapping[str, object] = field(default_factory=dict)
    # The request field whose value a prefix must share to be reused, and the one that allows reuse.
    cache_salt_field: str | None = None
    cache_switch_field: str | None = None
    # The header whose value the engine puts into its id for a request.
    request_id_header: str | None = None
    # Or the field of the body that it takes as that id.
    request_id_field: str | None = None
    # The Responses API has one of its own, and heeds neither.
    response_id_field: str | None = None
    # The header that sends a request to one data-parallel engine, by its rank.
    rank_header: str | None = None
    # The entry point group through which the engine loads the probe.
    plugin_group: str | None = None
    # Our entry points in that group, as in pyproject.toml.
    plugins: Mapping[str, str] = field(default_factory=dict)
    # If decoding stalls during each prefill: the setting that mixes both in one step.
    mixed_steps_setting: str | None = None
    # On a GPU, it schedules a step while the one before runs.
    overlaps_steps: bool = False
    # It admits a request only if the KV cache also has room for the answers to come.
    reserves_answers: bool = False
    # The most tokens of a step for which it captures CUDA graphs, given its slots and settings.
    graph_tokens: Callable[[int, Settings], int] = lambda slots, settings: 0
    # Its probe can record kernels.
    kernel_windows: bool = False
    profiler: Profiler | None = None
    knobs: Knobs = field(default_factory=Knobs)
    # Request fields, each with the first release that does not silently ignore it.
    fields_since: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Its advice for a server with these settings.
    advise: Callable[[Advice, Settings], Advice] = lambda advice, settings: advice
    # Adds the version and settings that the engine's API reports.
    describe: Callable[[Server, Fetch], Server] = lambda server, fetch: server
    # Settings that follow from those that were seen, and that it does not state.
    implied: Callable[[Server], Settings] = lambda server: {}
    # The effective settings from its API, given its command line, if known, and the model's name.
    in_effect: Callable[[Sequence[str], str, Fetch], Iterable[Setting]] = lambda *given: ()
    # None if a setting changes the bytes of a step in a way that is not known.
    serving: Callable[[Invocation, Fetch], ServedModel | None] = lambda invocation, fetch: None

    def mixes_steps(self, settings: Settings) -> bool:
        return self.mixed_steps_setting is None or self.mixed_steps_setting in settings
