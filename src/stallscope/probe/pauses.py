"""Garbage collections and compilations, which stop the thread that serves."""

import gc
import sys
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any

from stallscope.probe.collector import Collector, Hook
from stallscope.run.probe_tables import Pause, PauseKind

# The many shorter collections are part of ordinary host work.
_SHORTEST_COLLECTION_NS = 500_000


class GcPauses(Collector):
    name = "garbage collections"

    def attach(self) -> None:
        start_ns = monotonic_ns()

        def note(phase: str, info: dict[str, int]) -> None:
            nonlocal start_ns
            if phase == "start":
                start_ns = monotonic_ns()
            elif (end_ns := monotonic_ns()) - start_ns >= _SHORTEST_COLLECTION_NS:
                name = f"generation {info['generation']}"
                self.buffer.append(Pause(self.pid, PauseKind.GC, name, start_ns, end_ns))

        gc.callbacks.append(note)
        self.on_detach(partial(gc.callbacks.remove, note))


class TritonCompiles(Collector):
    """Hooks only what runs once for a kernel, so that a launch costs nothing more."""

    name = "Triton compilations"

    def attach(self) -> None:
        # Without a device vLLM puts a placeholder in Triton's place, which has no such modules.
        if jit := sys.modules.get("triton.runtime.jit"):
            self._time(jit.JITFunction, "_do_compile", lambda function, *_: function.fn.__name__)
        if tuner := sys.modules.get("triton.runtime.autotuner"):
            self._time(tuner.Autotuner, "_bench", lambda tuned, *_: tuned.base_fn.__name__)
        if driver := sys.modules.get("triton.backends.nvidia.driver"):
            # It builds a C module for each new signature, which can take as long as the kernel.
            self._time(driver.CudaLauncher, "__init__", lambda _, source, *__: source.name)

    def _time(self, owner: type, method: str, name_of: Callable[..., str]) -> None:
        def wrap(original: Hook) -> Hook:
            def timed(*args: Any, **kwargs: Any) -> Any:
                start_ns = monotonic_ns()
                result = original(*args, **kwargs)
                with self.guarded():
                    name = f"Triton: {name_of(*args)}"
                    pause = Pause(self.pid, PauseKind.COMPILE, name, start_ns, monotonic_ns())
                    self.buffer.append(pause)
                return result

            return timed

        self.hook(owner, method, wrap)


class TorchCompiles(Collector):
    name = "torch compilations"

    def attach(self) -> None:
        if not (callback := sys.modules.get("torch._dynamo.callback")):
            return
        start_ns = monotonic_ns()

        def start(*_: object) -> None:
            nonlocal start_ns
            start_ns = monotonic_ns()

        def end(*_: object) -> None:
            self.buffer.append(
                Pause(self.pid, PauseKind.COMPILE, "torch.compile", start_ns, monotonic_ns())
            )

        handler = callback.callback_handler
        handler.register_start_callback(start)
        handler.register_end_callback(end)
        # `torch._dynamo.reset` empties the lists, after which there is nothing to remove.
        self.on_detach(
            lambda: start in handler.start_callbacks and handler.remove_start_callback(start)
        )
        self.on_detach(lambda: end in handler.end_callbacks and handler.remove_end_callback(end))
