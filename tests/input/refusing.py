"""Gives each reader each wrong file under a cap on memory, and prints how it ended."""

import json
import resource
import sys
from pathlib import Path

from typer.testing import CliRunner

from stallscope.cli.main import app

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for arguments in json.loads(Path(sys.argv[1]).read_text()):
    # The commands look there for the `--` that the parser takes out.
    sys.argv[1:] = arguments
    done = CliRunner().invoke(app, arguments)
    print(json.dumps([done.exit_code, done.output or repr(done.exception)]))
