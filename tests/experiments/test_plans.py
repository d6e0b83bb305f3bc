"""Reading and writing plans, and editing commands."""

import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stallscope import InputError, Load, dry_run
from stallscope.experiments.commands import apply_change, shell_line
from stallscope.experiments.reading import read_plan
from stallscope.experiments.writing import write_plan
from stallscope.run.experiment import Change

TOP = 'hypothesis = "It helps"\npredicted_speedup = 1.5\n'
SERVER = '[server]\nurl = "127.0.0.1:1"\ncommand = "llama-server -np 1 --mlock"\n'
FACTOR = '[factors.slots]\nflags = "--parallel 4"\n'


def plan(text):
    Path("plan.toml").write_text(text)
    return read_plan(Path("plan.toml"))


@pytest.mark.parametrize(
    ("command", "change", "result"),
    [
        (
            "taskset -c 1 llama-server -c 9 -np 1",
            Change(("-c", "5")),
            "taskset -c 1 llama-server -np 1 -c 5",
        ),
        (
            "llama-server -t -1 --mlock",
            Change(("--threads", "2")),
            "llama-server --mlock --threads 2",
        ),
        ("vllm serve --enforce-eager m", Change(drop=("--enforce-eager",)), "vllm serve m"),
        (
            "vllm serve m --max_num_seqs=2",
            Change(("--max-num-seqs", "8")),
            "vllm serve m --max-num-seqs 8",
        ),
        ("vllm serve m -sc.method x", Change(drop=("--speculative-config",)), "vllm serve m"),
        ("env A=1 vllm serve m", Change(env={"A": "0", "B": "2"}), "env B=2 env A=0 vllm serve m"),
        ("docker run -t image", Change(("-t", "2")), "docker run -t image -t 2"),
    ],
)
def test_editing_a_command(command, change, result):
    assert apply_change(command.split(), change) == tuple(result.split())


@settings(max_examples=25)
@given(st.lists(st.text(st.sampled_from("a $'\"{}\\;*`\n"), max_size=8), min_size=1, max_size=3))
def test_a_shown_command_reaches_a_shell_word_for_word(words):
    words = [*words, "${a}", "$${a}"]
    printed = subprocess.check_output(
        ["sh", "-c", f"printf '%s\\0' {shell_line(words)}"], text=True
    )
    assert printed.split("\0")[:-1] == words


def test_the_order_is_balanced_and_every_combination_runs():
    plan(TOP + SERVER + FACTOR + '[factors.threads]\nflags = "-t {value}"\nvalues = [1, 2]\n')
    schedule = dry_run("plan.toml").schedule
    places = {}
    for place, trial in enumerate(schedule):
        places.setdefault(trial.variant, []).append(place)
    assert len(places) == 6
    assert len({sum(own) for own in places.values()}) == 1
    assert schedule[5].command == "llama-server --mlock --parallel 4 -t 2"


def test_the_length_follows_the_plan():
    plan(
        TOP
        + "repeats = 2\n"
        + SERVER
        + "start_seconds = 100\n[workloads.w]\nduration = 60\n"
        + FACTOR
    )
    assert dry_run("plan.toml").estimated_s == pytest.approx(4 * 160, rel=0.1)


def test_a_plan_as_people_save_it():
    clean = plan(TOP + SERVER + "[workloads.w]\noutput_tokens = 8\n" + FACTOR)
    text = TOP.replace("predicted_s", "Predicted-S") + SERVER.replace("url", "URL")
    text += "\n\n[Workloads.w]\noutput-tokens = 8\n" + FACTOR.replace(
        '"--parallel 4"', '["--parallel", 4]'
    )
    assert plan("\ufeff" + text.replace("\n", "\r\n")) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SERVER + FACTOR, "needs the key `hypothesis`"),
        (TOP + "repeat = 2\n" + SERVER + FACTOR, "did you mean repeats"),
        (TOP + "repeats = 0\n" + SERVER + FACTOR, "repeats"),
        (TOP + SERVER + "[factors.a]\n", "changes nothing"),
        (TOP + SERVER + '[factors.a]\napply = "true"\n', "apply and undo"),
        (TOP + SERVER + '[factors.a]\ndrop = "--mlok"\n', "no --mlok to drop"),
        (TOP + SERVER + '[factors.a]\nflags = "-t"\nvalues = [1]\n', "{value}"),
        (TOP + SERVER + '[factors.a]\nflags = "-t ${UNSET_NAME}"\n', "UNSET_NAME is not set"),
        (TOP + SERVER + FACTOR + '[factors.b]\nflags = "-np 2"\n', "two factors set --parallel"),
        (
            TOP + SERVER + FACTOR + "[workloads.w]\nconcurrency = 0\n",
            r"workloads.w\]: --concurrency",
        ),
        (TOP + SERVER + FACTOR + '[workloads.w]\ndataset = "absent.txt"\n', "absent.txt"),
        (TOP + SERVER + FACTOR + '[workloads."../w"]\n', "a name has"),
        (TOP + SERVER.replace("--mlock", "> log") + FACTOR, "no shell runs it"),
        (TOP + SERVER.replace('"llama', "\"sh -c 'llama").replace('k"', "k'\"") + FACTOR, "sh -c"),
        (TOP + '[server]\nurl = "127.0.0.1:1"\n' + FACTOR, "needs the server's command"),
        (
            TOP + SERVER + "".join(f'[factors.f{n}]\nflags = "--f{n}"\n' for n in range(7)),
            "128 variants",
        ),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


VALUES = st.recursive(
    st.booleans()
    | st.integers(-1, 5)
    | st.floats()
    | st.sampled_from(["", "a", "-t {value}", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "flags"]), inner)
    ),
    max_leaves=3,
)
PLACES = [
    *(("workloads", "w", key) for key in Load.__dataclass_fields__),
    *(
        ("factors", "f", key)
        for key in ("flags", "drop", "env", "values", "levels", "url", "command")
    ),
    *(("server", key) for key in ("url", "command", "env", "metrics", "ready_timeout")),
    *(
        (key,)
        for key in ("margin", "metric", "predicted_speedup", "server", "workloads", "factors")
    ),
]


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(PLACES), VALUES)
def test_any_value_anywhere_gives_a_schedule_or_a_message(place, value):
    document = table = {
        "hypothesis": "h",
        "predicted_speedup": 2,
        "server": {"url": "127.0.0.1:1", "command": "server"},
        "workloads": {"w": {}},
        "factors": {"f": {"flags": "-t 1"}},
    }
    for key in place[:-1]:
        table = table[key]
    table[place[-1]] = value
    Path("plan.toml").write_text(tomli_w.dumps(document))
    with suppress(InputError):
        assert dry_run("plan.toml").estimated_s > 0


def test_a_written_plan_reads_back_and_holds_no_secret(monkeypatch):
    command = "llama-server --api-key hush-hush --chat-template '$${x} y'"
    load = """[workloads.w]\nextra_body = '{"stop": null}'\n"""
    first = plan(TOP + f'[server]\nurl = "127.0.0.1:1"\ncommand = "{command}"\n' + FACTOR + load)
    write_plan(first, Path("again.toml"))
    assert "hush" not in Path("again.toml").read_text() + str(first.manifest())
    monkeypatch.setenv("SECRET_1", "hush-hush")
    assert read_plan(Path("again.toml")) == first
    assert first.command == tuple(shlex.split(command.replace("$$", "$")))
