"""One seed's draw: it is timed first, and only a slowdown or a decoy is diagnosed."""

import shutil
import string
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from random import Random
from statistics import fmean, median

from stallscope.errors import ServerError
from stallscope.lab.cases.setup import LLAMA, EngineName
from stallscope.lab.faults import call_worker
from stallscope.lab.random.bench import Bench
from stallscope.lab.random.draws import Drawn, draw_field, draw_option, drawable, list_fields
from stallscope.lab.random.options import EngineOption, read_options
from stallscope.lab.scoring.truth import DRAWN, RUN_DIRECTORY, TRUTH_FILE, Truth
from stallscope.lab.servers import LabServer
from stallscope.load.options import Load
from stallscope.run.documents import replace_file

SOURCES = ("option", "field", "function")

_SLOWDOWN, _DECOY = 1.5, 1.05
# The first timing is rough, so a little less is looked at again.
_WORTH_A_LOOK = 1.4
# A draw is first set beside the median of so many earlier runs of the plain server.
_CONTROLS = 3
# Streams, prompt tokens and output tokens. Each load is one round.
_LOADS = ((1, 32, 24), (2, 64, 16), (1, 256, 12), (3, 16, 12))
# So many are drawn together. Most do nothing, and a Python engine refuses more of them.
_TOGETHER, _TOGETHER_IN_PYTHON = 4, 2

Running = Callable[[], AbstractContextManager[LabServer]]


class RandomCases:
    def __init__(self, bench: Bench, engine: EngineName, program: Path, decoy_share: float) -> None:
        self._bench, self._engine, self._program = bench, engine, program
        self._decoy_share = decoy_share
        self._counted: Load | None = None
        self._controls_ms: dict[Load, list[float]] = defaultdict(list)

    def run(self, seed: int, sources: Sequence[str], directory: Path) -> Truth | None:
        """None if the draw is neither. Raises ServerError if the engine refuses it."""
        draws = Random(f"{self._engine}/{seed}")
        source = draws.choice(sources)
        streams, prompt, output = _LOADS[0] if source == "function" else draws.choice(_LOADS)
        load = Load(
            concurrency=streams, requests=streams, input_tokens=prompt, output_tokens=output
        )
        while len(self._controls_ms[load]) < _CONTROLS:
            self._control(load)
        plain_ms = median(self._controls_ms[load][-_CONTROLS:])
        if source == "function":
            settings, running = self._function(draws, load, plain_ms)
        else:
            settings = self._options(draws) if source == "option" else self._fields(draws)
            running = lambda: self._bench.server(settings)  # noqa: E731
        is_kept = draws.random() < self._decoy_share
        with running() as server:
            timed_ms = [self._bench.time(server, load, settings)]
            is_slow = timed_ms[0] >= _WORTH_A_LOOK * plain_ms
            if not (is_slow or (timed_ms[0] < _DECOY * plain_ms and is_kept)):
                return None
            took_ms = self._bench.diagnose(server, load, settings, directory / RUN_DIRECTORY)
            # Judged by its diagnosed run, a decoy would drop out whenever the machine was slow.
            timed_ms.append(took_ms if is_slow else self._bench.time(server, load, settings))
        controls_ms = plain_ms, self._control(load)
        gain = fmean(timed_ms) / fmean(controls_ms)
        culprits = self._culprits(settings, load, gain, plain_ms) if gain >= _SLOWDOWN else []
        if not (culprits if is_slow else gain < _DECOY):
            shutil.rmtree(directory)
            return None
        how = f"{', '.join(map(str, settings))}; {streams} x {prompt} in, {output} out"
        truth = Truth(
            *(self._engine, seed, f"{DRAWN}{source}", how, (), gain),
            control_ratio=max(controls_ms) / min(controls_ms),
            culprits=tuple(name for one in culprits for name in one.names),
            bystanders=tuple(name for one in settings if one not in culprits for name in one.names),
        )
        replace_file(directory / TRUTH_FILE, truth, pretty=True)
        return truth

    @cached_property
    def _every_option(self) -> list[EngineOption]:
        return drawable(read_options(self._engine.removesuffix("-cpu"), self._program))

    @cached_property
    def _every_field(self) -> list[EngineOption]:
        with self._bench.server(()) as server:
            return list_fields(server.url)

    def _options(self, draws: Random) -> list[Drawn]:
        count = _TOGETHER if self._engine == LLAMA else _TOGETHER_IN_PYTHON
        return [draw_option(draws, one) for one in draws.sample(self._every_option, count)]

    def _fields(self, draws: Random) -> list[Drawn]:
        """Those that the server takes."""
        drawn = [draw_field(draws, one) for one in draws.sample(self._every_field, _TOGETHER)]
        taken: list[Drawn] = []
        for one in drawn:
            with suppress(ServerError):
                self._time((*taken, one), Load(requests=1, input_tokens=1, output_tokens=1))
                taken.append(one)
        return taken

    def _function(self, draws: Random, load: Load, plain_ms: float) -> tuple[list[Drawn], Running]:
        package, function = ("".join(draws.choices(string.ascii_lowercase, k=7)) for _ in range(2))
        added_s = (
            plain_ms / 1000 * draws.choice((0.005, draws.uniform(0.6, 3), draws.uniform(0.6, 3)))
        )
        arguments = draws.random(), package, function, added_s, load.output_tokens

        @contextmanager
        def running() -> Iterator[LabServer]:
            with self._bench.server(()) as server:
                if load != self._counted:
                    call_worker(server, "count_calls")
                    self._bench.time(server, load)
                    call_worker(server, "stop_counting")
                    self._counted = load
                call_worker(server, "slow_down", *arguments)
                try:
                    yield server
                finally:
                    call_worker(server, "speed_up")

        return [Drawn((function,), label=f"{package}.{function}")], running

    def _culprits(
        self, settings: Sequence[Drawn], load: Load, gain: float, plain_ms: float
    ) -> Sequence[Drawn]:
        """The one that alone brings half of the slowdown, twice. Failing that, it takes several."""
        if len(settings) == 1:
            return settings
        half = (1 + gain) / 2
        for one in settings:
            with suppress(ServerError):
                if self._time([one], load) >= half * plain_ms and self._slows([one], load, half):
                    return [one]
        return settings if self._slows(settings, load, _WORTH_A_LOOK) else []

    def _slows(self, settings: Sequence[Drawn], load: Load, times: float) -> bool:
        """Beside a new control, since a shared CPU changes its speed every few seconds."""
        return self._time(settings, load) >= times * self._control(load)

    def _control(self, load: Load) -> float:
        self._controls_ms[load].append(self._time((), load))
        return self._controls_ms[load][-1]

    def _time(self, settings: Sequence[Drawn], load: Load) -> float:
        with self._bench.server(settings) as server:
            return self._bench.time(server, load, settings)
