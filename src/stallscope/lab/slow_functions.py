"""Slows a function of the engine, drawn from those that it calls, as a careless plugin would."""

import functools
import inspect
import re
import sys
import time
import types
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any

# A function that is called more often would be slowed by any wrapper.
_MOST_CALLS = 5000
_PLUGIN = """
def wrap(original, seconds, clock, work):
    def {function}():
        until = clock() + seconds
        while clock() < until:
            {body}

    def wrapper(*args, **kwargs):
        {function}()
        return original(*args, **kwargs)

    return wrapper
"""
_BODIES = (
    "sum(number * number for number in range(200))",
    "work.re.search(r'(a|b)*c\\d', 'ab' * 40)",
    "work.json.loads(work.json.dumps([[0.5] * 40] * 4))",
    "work.time.sleep(max(until - clock(), 0))",
    "work.copy.deepcopy({'ids': list(range(50))})",
)


class SlowFunctions:
    """Its methods are called in the engine's own thread, with arguments as text."""

    _calls: Counter[tuple[str, str]]
    _restore: Callable[[], None] | None = None

    def count_calls(self) -> None:
        calls = self._calls = Counter()

        def note(frame: types.FrameType, event: str, _: object) -> None:
            if event == "call":
                calls[frame.f_globals.get("__name__", ""), frame.f_code.co_qualname] += 1

        sys.setprofile(note)

    def stop_counting(self) -> None:
        sys.setprofile(None)

    def slow_down(self, seed: str, package: str, function: str, total_s: str, steps: str) -> None:
        """Adds `total_s` to the load that was counted, in a method that most `steps` call."""
        draws = Random(seed)
        places = [
            (found, count)
            for place, count in sorted(self._calls.items())
            if int(steps) / 2 <= count <= _MOST_CALLS and (found := _method_at(*place))
        ]
        (owner, name), count = draws.choice(places)
        plugin = types.ModuleType(f"{package}.hooks")
        exec(_PLUGIN.format(function=function, body=draws.choice(_BODIES)), vars(plugin))
        work = types.SimpleNamespace(**{n: __import__(n) for n in ("re", "json", "time", "copy")})
        original = vars(owner)[name]
        slowed = plugin.wrap(original, float(total_s) / count, time.perf_counter, work)
        setattr(owner, name, functools.wraps(original)(slowed))
        self._restore = functools.partial(setattr, owner, name, original)

    def speed_up(self) -> None:
        if self._restore:
            self._restore()


def _method_at(module: str, qualified: str) -> tuple[Any, str] | None:
    if not (re.match(r"(vllm|sglang)\.", module) and re.fullmatch(r"\w+\.[a-z_]\w*", qualified)):
        return None
    holder, name = qualified.split(".")
    owner = getattr(sys.modules.get(module), holder, None)
    plain = inspect.isclass(owner) and inspect.isfunction(vars(owner).get(name))
    return (owner, name) if plain and not name.startswith("__") else None
