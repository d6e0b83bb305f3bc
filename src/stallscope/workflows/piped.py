"""Standard input and other pipes, as files."""

from pathlib import Path
from tempfile import mkdtemp

from stallscope.errors import InputError

STDIN = Path("-")
_MAX_PIPED_BYTES = 2**28
_BLOCK_BYTES = 2**20


def as_file(path: Path, scratch: Path) -> Path:
    """Every reader opens its file anew, which a pipe does not allow."""
    if path != STDIN and (path.is_file() or not path.exists()):
        return path
    copy = Path(mkdtemp(dir=scratch), "piped")
    try:
        with (
            open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as stream,
            copy.open("wb") as file,
        ):
            while block := stream.read(_BLOCK_BYTES):
                if file.write(block) and file.tell() > _MAX_PIPED_BYTES:
                    raise InputError(f"{path} is over the limit of 256 MiB for a pipe; give a file")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return copy
