"""A repository of the Hugging Face hub, read by ranges, and its copy in the local cache."""

import importlib.util
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from stallscope.errors import InputError
from stallscope.extras import install_command
from stallscope.run.inputs import BlockReader

_TIMEOUT_S = 20
_FIRST_RANGE_BYTES = 2**17
_MAX_RANGE_BYTES = 2**22
_PARTIAL_CONTENT, _PAST_THE_END = 206, 416


class HubError(InputError):
    """The hub gave no answer, or refused."""


class Repository:
    def __init__(self, name: str) -> None:
        if importlib.util.find_spec("huggingface_hub") is None:
            raise HubError(
                f"reading from the hub needs the `hub` extra; run: {install_command('hub')}"
            )
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import model_info

        with _as_hub_error():
            info = model_info(name, timeout=_TIMEOUT_S)
        self._name, self._revision = name, info.sha
        self._names = sorted(file.rfilename for file in info.siblings or ())

    def names(self) -> list[str]:
        return self._names

    def size(self, name: str) -> None:
        return None

    def open(self, name: str) -> io.BufferedReader:
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self._name, name, revision=self._revision)
        return io.BufferedReader(BlockReader(_ranges(url)))


def cached_snapshot(
    name: str, environment: Mapping[str, str], as_it_sees: Callable[[Path], Path] = Path
) -> Path | None:
    """The snapshot that the hub's client would find in a process with that environment."""
    caches = environment.get("XDG_CACHE_HOME") or f"{environment.get('HOME', '~')}/.cache"
    home = environment.get("HF_HOME") or f"{caches}/huggingface"
    cache = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE")
    folder = as_it_sees(Path(cache or f"{home}/hub").expanduser())
    repository = folder / f"models--{name.replace('/', '--')}"
    main = repository / "refs" / "main"
    commit = main.read_text("ascii", "replace").strip() if main.is_file() else ""
    return repository / "snapshots" / commit if re.fullmatch(r"[0-9a-f]{40}", commit) else None


def _ranges(url: str) -> Iterator[bytes]:
    """The ranges double in size, so that little more than a header is fetched."""
    start = 0
    while True:
        size = min(max(start, _FIRST_RANGE_BYTES), _MAX_RANGE_BYTES)
        yield (content := _fetch(url, start, size))
        if len(content) < size:
            return
        start += size


def _fetch(url: str, start: int, size: int) -> bytes:
    from huggingface_hub import get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    with (
        _as_hub_error(),
        get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_S) as reply,
    ):
        if reply.status_code == _PAST_THE_END:
            return b""
        hf_raise_for_status(reply)
        content = b""
        for chunk in reply.iter_bytes():
            content += chunk
            # A mirror that ignores the range would send all the weights.
            if len(content) >= size:
                break
        if start and reply.status_code != _PARTIAL_CONTENT:
            raise OSError("it does not serve parts of a file")
        return content[:size]


@contextmanager
def _as_hub_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Which errors escape depends on the hub client's HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise HubError(
                f"there is no such path, and the hub has no such model or keeps it closed (HTTP "
                f"{status}); for a gated one, set HF_TOKEN"
            ) from error
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise HubError(f"there is no such path, and the hub cannot be read: {reason}") from error
