"""Installs the last commit as users would, and has each copy diagnose a real llama.cpp.

    python benchmarks/installing.py OUT_DIR [WAY...] [--python PYTHON] [--beside VLLM_PYTHON]

Every way gets a new environment under OUT_DIR, which should lie outside the checkout. `lowest`
takes the oldest versions that our bounds allow. `--beside` makes dry runs against an environment
with vLLM instead, and changes nothing in it. It needs `uv` on PATH.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from stallscope.lab.servers import llama_server

CHECKOUT = Path(__file__).resolve().parents[1]
WAYS = ("pip-wheel", "pip-git", "uv-wheel", "uv-git", "lowest")
LOAD = "--requests 4 --input-tokens 8 --output-tokens 16 --concurrency 1"
EXTRAS = "deep,hub,lab,tokenizer"


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))}\n{done.stderr}")
    return done.stdout


def build(out):
    """uv builds the wheel from the sdist, so this tries both."""
    run("git", "clone", CHECKOUT, out / "source")
    run("uv", "build", out / "source", "--out-dir", out / "dist")
    for file in sorted((out / "dist").glob("stallscope*")):
        print(f"{file.name}: {file.stat().st_size / 1e6:.1f} MB")
    return next((out / "dist").glob("*.whl"))


def install(way, home, wheel, python):
    source = f"git+{CHECKOUT.as_uri()}" if way.endswith("git") else wheel
    if way.startswith("pip"):
        run(python, "-m", "venv", home)
        run(home / "bin/pip", "install", "--no-compile", source)
        return
    run("uv", "venv", "--python", python, home)
    # uv lowers only what is asked for by name.
    listed = wheel.parents[1] / "source/pyproject.toml"
    lowest = ["--resolution", "lowest-direct", "-r", listed] if way == "lowest" else []
    run("uv", "pip", "install", "--python", home, *lowest, source)


def try_it(home):
    program = home / "bin/stallscope"
    with llama_server() as server:
        arguments = "diagnose", server.url, *LOAD.split(), "--out", "run", "--json"
        result = json.loads(run(program, *arguments, cwd=home))
    page = (home / "run/report.html").read_text()
    assert result["stages"][0]["requests"]["ok"] == 4 and result["budget"] and "</html>" in page
    for command in "--help", "doctor", "report run", "export run --format parquet":
        run(program, *command.split(), cwd=home)
    return f"{run(home / 'bin/python', '--version').strip()}: {result['verdict']}"


def beside(python, wheel, out):
    """First against what is installed, then against what vLLM alone would install today."""
    names = run(python, "-m", "pip", "list", "--format=freeze").splitlines()
    had = {line.partition("==")[0].lower().replace("_", "-") for line in names}
    for wanted in str(wheel), f"{wheel}[{EXTRAS}]":
        dry_run = "install", "--dry-run", "--quiet", "--report", "-", wanted
        planned = json.loads(run(python, "-m", "pip", *dry_run))["install"]
        added = {entry["metadata"]["name"].lower().replace("_", "-") for entry in planned}
        print(f"{Path(wanted).name} adds {sorted(added - had)}, changes {sorted(added & had)}")
    asking = "from importlib.metadata import requires; print(*requires('vllm'), sep='\\n')"
    needs = [line for line in run(python, "-c", asking).splitlines() if "extra ==" not in line]
    (out / "vllm.in").write_text("\n".join(needs))
    compiling = "uv", "pip", "compile", "--python", python, "--no-annotate", "--no-header"
    (out / "vllm.txt").write_text(pins := run(*compiling, out / "vllm.in"))
    (out / "ours.in").write_text(f"{wheel}[{EXTRAS}]")
    both = run(*compiling, out / "vllm.txt", out / "ours.in")
    print(f"All {len(pins.splitlines())} pins of a new vLLM hold, with these added:")
    print(*sorted(set(both.splitlines()) - set(pins.splitlines())), sep=", ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=lambda text: Path(text).resolve())
    parser.add_argument("ways", nargs="*", metavar="WAY", help=", ".join(WAYS))
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--beside")
    given = parser.parse_args()
    built = build(given.out)
    if given.beside:
        beside(given.beside, built, given.out)
    else:
        for name in given.ways or WAYS:
            install(name, given.out / name, built, given.python)
            print(name, try_it(given.out / name), flush=True)
