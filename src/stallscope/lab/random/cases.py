"""One seed's draw: it is timed first, and only a slowdown or a decoy is diagnosed."""

import shutil
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import NamedTuple

from stallscope.errors import ServerError
from stallscope.lab.cases.setup import GPU, LLAMA, EngineName
from stallscope.lab.faults import call_worker
from stallscope.lab.gpu_servers import LARGE, SMALL
from stallscope.lab.random.bench import Bench
from stallscope.lab.random.draws import Drawn, draw_field, draw_option, drawable, list_fields
from stallscope.lab.random.options import EngineOption, read_options
from stallscope.lab.random.servers import Servers, Start, start_for
from stallscope.lab.scoring.truth import DRAWN, LOG_FILE, RUN_DIRECTORY, TRUTH_FILE, Truth
from stallscope.lab.servers import LabServer
from stallscope.load.options import Load
from stallscope.run.documents import replace_file

OPTION, FIELD, FUNCTION = SOURCES = "option", "field", "function"

_SLOWDOWN, _DECOY = 1.5, 1.05
# The first timing is rough, so a little less is looked at again.
_WORTH_A_LOOK = 1.4
# A draw is first set beside the median of so many earlier runs of the plain server.
_CONTROLS = 3
# Streams, prompt tokens, output tokens and rounds.
_LOADS = ((1, 32, 24, 1), (2, 64, 16, 1), (1, 256, 12, 1), (3, 16, 12, 1))
_GPU_LOADS = ((1, 128, 96, 2), (8, 256, 64, 2), (32, 128, 96, 2), (2, 3000, 32, 2))
# A wave of servers with drawn options would not fit with the large one.
_GPU_MODELS = (SMALL, SMALL, SMALL, LARGE)
# So many are drawn together. Most do nothing, and a Python engine refuses more of them. On a GPU,
# the starts that tell several apart would take longer than drawing one at a time.
_TOGETHER = 4
_OPTIONS_TOGETHER = defaultdict(lambda: 2, {LLAMA: _TOGETHER, GPU: 1})


class Work(NamedTuple):
    model: str
    streams: int
    prompt: int
    output: int
    rounds: int = 1

    @property
    def load(self) -> Load:
        return Load(
            concurrency=self.streams,
            requests=self.streams * self.rounds,
            input_tokens=self.prompt,
            output_tokens=self.output,
        )

    def __str__(self) -> str:
        return f"{self.model} {self.streams} x {self.prompt} in, {self.output} out".strip()


@dataclass(frozen=True)
class Draw:
    """What is drawn before a server runs. The first of `works` that it slows makes the case."""

    seed: int
    source: str
    works: Sequence[Work]
    options: Sequence[Drawn]
    draws: Random

    @property
    def starts(self) -> tuple[Start, Start]:
        model = self.works[0].model
        return Start(model), start_for(model, self.options)


class RandomCases:
    def __init__(
        self, servers: Servers, bench: Bench, engine: EngineName, program: Path, decoys: float
    ) -> None:
        self._servers, self._bench, self._engine, self._program = servers, bench, engine, program
        self._decoy_share = decoys
        self._counted: set[int] = set()
        self._controls_ms: dict[Work, list[float]] = defaultdict(list)

    def draw(self, seed: int, sources: Sequence[str]) -> Draw:
        draws, on_gpu = Random(f"{self._engine}/{seed}"), self._engine == GPU
        source, every = draws.choice(sources), _GPU_LOADS if on_gpu else _LOADS
        loads = [every[0] if source == FUNCTION else draws.choice(every)]
        model, options = draws.choice(_GPU_MODELS) if on_gpu else "", []
        if source == OPTION:
            chosen = draws.sample(self._every_option, _OPTIONS_TOGETHER[self._engine])
            options = [draw_option(draws, one) for one in chosen]
        if options and on_gpu:
            model, loads = SMALL, draws.sample(every, len(every))
        return Draw(seed, source, [Work(model, *load) for load in loads], options, draws)

    def run(self, draw: Draw, directory: Path) -> Truth | None:
        """None if the draw is neither. Raises ServerError if the engine refuses it."""
        plains_ms = {work: self._plain_ms(work) for work in draw.works}
        with self._drawn(draw, plains_ms[draw.works[0]]) as (server, settings):
            work, first_ms = self._first_slowed(server, settings, plains_ms)
            is_slow = first_ms >= _WORTH_A_LOOK * (plain_ms := plains_ms[work])
            is_kept = draw.draws.random() < self._decoy_share
            if not (is_slow or (first_ms < _DECOY * plain_ms and is_kept)):
                return None
            took_ms = self._bench.diagnose(server, work.load, settings, directory / RUN_DIRECTORY)
            (directory / LOG_FILE).write_text(server.read_log())
            # Judged by its diagnosed run, a decoy would drop out whenever the machine was slow.
            second_ms = took_ms if is_slow else self._bench.time(server, work.load, settings)
        controls_ms = plain_ms, self._control(work)
        gain = fmean((first_ms, second_ms)) / fmean(controls_ms)
        culprits = self._culprits(settings, work, gain, plain_ms) if gain >= _SLOWDOWN else []
        if not (culprits if is_slow else gain < _DECOY):
            shutil.rmtree(directory)
            return None
        how = f"{', '.join(map(str, settings))}; {work}"
        truth = Truth(
            *(self._engine, draw.seed, f"{DRAWN}{draw.source}", how, (), gain),
            control_ratio=max(controls_ms) / min(controls_ms),
            culprits=tuple(name for one in culprits for name in one.names),
            bystanders=tuple(name for one in settings if one not in culprits for name in one.names),
        )
        replace_file(directory / TRUTH_FILE, truth, pretty=True)
        return truth

    def _first_slowed(
        self, server: LabServer, settings: Sequence[Drawn], plains_ms: dict[Work, float]
    ) -> tuple[Work, float]:
        """Or else the last."""
        for work, plain_ms in plains_ms.items():
            took_ms = self._bench.time(server, work.load, settings)
            if took_ms >= _WORTH_A_LOOK * plain_ms and self._bench.on_gpu:
                # It may have compiled a kernel.
                took_ms = self._bench.time(server, work.load, settings)
            if took_ms >= _WORTH_A_LOOK * plain_ms:
                break
        return work, took_ms

    @cached_property
    def _every_option(self) -> list[EngineOption]:
        options = read_options(self._engine.partition("-")[0], self._program)
        return drawable(options, on_gpu=self._engine == GPU)

    @contextmanager
    def _drawn(self, draw: Draw, plain_ms: float) -> Iterator[tuple[LabServer, Sequence[Drawn]]]:
        settings = self._fields(draw) if draw.source == FIELD else draw.options
        with self._servers.running(draw.starts[1]) as server:
            if draw.source != FUNCTION:
                yield server, settings
                return
            slowed = self._slow_a_function(server, draw, plain_ms)
            try:
                yield server, [slowed]
            finally:
                call_worker(server, "speed_up")

    def _fields(self, draw: Draw) -> list[Drawn]:
        """Those that the server takes."""
        with self._servers.running(draw.starts[0]) as server:
            every = list_fields(server.url)
        drawn = [draw_field(draw.draws, one) for one in draw.draws.sample(every, _TOGETHER)]
        taken: list[Drawn] = []
        # Two fields may be drawn as the same pair.
        for one in {one.names: one for one in drawn}.values():
            with suppress(ServerError):
                self._time((*taken, one), Work(draw.works[0].model, 1, 1, 1))
                taken.append(one)
        return taken

    def _slow_a_function(self, server: LabServer, draw: Draw, plain_ms: float) -> Drawn:
        draws, work = draw.draws, draw.works[0]
        package, function = ("".join(draws.choices(string.ascii_lowercase, k=7)) for _ in range(2))
        times = draws.choice((0.005, draws.uniform(0.6, 3), draws.uniform(0.6, 3)))
        if server.pid not in self._counted:
            call_worker(server, "count_calls")
            self._bench.time(server, work.load)
            call_worker(server, "stop_counting")
            self._counted.add(server.pid)
        added_s, steps = times * plain_ms / 1000 * work.rounds, work.output * work.rounds
        call_worker(server, "slow_down", draws.random(), package, function, added_s, steps)
        return Drawn((function,), label=f"{package}.{function}")

    def _culprits(
        self, settings: Sequence[Drawn], work: Work, gain: float, plain_ms: float
    ) -> Sequence[Drawn]:
        """The one that alone brings half of the slowdown, twice. Failing that, it takes several."""
        if len(settings) == 1:
            return settings
        half = (1 + gain) / 2
        for one in settings:
            with suppress(ServerError):
                if self._time([one], work) >= half * plain_ms and self._slows([one], work, half):
                    return [one]
        return settings if self._slows(settings, work, _WORTH_A_LOOK) else []

    def _slows(self, settings: Sequence[Drawn], work: Work, times: float) -> bool:
        """Beside a new control, since a shared CPU changes its speed every few seconds."""
        return self._time(settings, work) >= times * self._control(work)

    def _plain_ms(self, work: Work) -> float:
        while len(self._controls_ms[work]) < _CONTROLS:
            self._control(work)
        return median(self._controls_ms[work][-_CONTROLS:])

    def _control(self, work: Work) -> float:
        self._controls_ms[work].append(self._time((), work))
        return self._controls_ms[work][-1]

    def _time(self, settings: Sequence[Drawn], work: Work) -> float:
        with self._servers.running(start_for(work.model, settings)) as server:
            return self._bench.time(server, work.load, settings)
