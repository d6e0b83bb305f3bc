from itertools import count
from pathlib import Path

import pytest

from stallscope import explain


@pytest.fixture
def explained():
    """Takes paths, or what a file is to hold. A pair is a file's name and its text."""
    numbers = count()

    def saved(content):
        name, content = content if isinstance(content, tuple) else (f"file{next(numbers)}", content)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Path(name)

    def run(*files, html=False, **options):
        paths = [file if isinstance(file, Path) else saved(file) for file in files]
        return explain(paths, out=f"run{next(numbers)}", html=html, **options)

    return run
