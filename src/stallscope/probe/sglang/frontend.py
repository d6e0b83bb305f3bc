"""When SGLang's front end dispatches each sequence to the scheduler, and of which request."""

import sys
from time import monotonic_ns
from typing import Any

from stallscope.probe.collector import MAX_BUFFERED, Collector, Hook
from stallscope.probe.steps import stored_name
from stallscope.run.probe_tables import Handover


class Handovers(Collector):
    name = "arrivals"

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._manager = manager
        self._requests: dict[str, str] = {}

    def attach(self) -> None:
        messages = sys.modules["sglang.srt.managers.io_struct"]
        single = messages.TokenizedGenerateReqInput
        several = messages.BatchTokenizedGenerateReqInput

        def wrap_dispatch(original: Hook) -> Hook:
            def dispatch(*args: Any, **kwargs: Any) -> Any:
                with self.guarded():
                    if isinstance(message := args[0], single | several):
                        for one in message.batch if isinstance(message, several) else [message]:
                            self._note(one.rid)
                return original(*args, **kwargs)

            return dispatch

        self.hook(messages.GenerateReqInput, "regenerate_rid", self._wrap_rename)
        self.hook(self._manager, "_dispatch_to_scheduler", wrap_dispatch)

    def _note(self, name: str) -> None:
        request = stored_name(self._requests.pop(name, name))
        self.buffer.append(Handover(self.pid, stored_name(name), request, monotonic_ns()))

    def _wrap_rename(self, original: Hook) -> Hook:
        """With n above 1, each choice gets a random id, which tells nothing of the request's."""

        def regenerate_rid(choice: Any, *args: Any, **kwargs: Any) -> Any:
            request = getattr(choice, "rid", None)
            name = original(choice, *args, **kwargs)
            if isinstance(request, str) and isinstance(name, str):
                # Choices of a request that is aborted are never dispatched.
                if len(self._requests) >= MAX_BUFFERED:
                    del self._requests[next(iter(self._requests))]
                self._requests[name] = request
            return name

        return regenerate_rid
