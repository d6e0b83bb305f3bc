"""Which of a server's flags and variables count as changed, and what is stored of them."""

import pytest
from engine_defaults import stated_by
from hypothesis import given
from hypothesis import strategies as st

from stallscope.engines.catalogue import engine_named
from stallscope.engines.defaults import changed_options, defaults_of
from stallscope.engines.option_kinds import Kind, can_move, kind_of
from stallscope.experiments.commands import apply_change
from stallscope.lab.random.draws import drawable
from stallscope.lab.random.options import EngineOption, parse_help
from stallscope.run.experiment import Change


def changed(engine, command, **environment):
    options = changed_options(engine_named(engine), command.split(), environment)
    return options if options is None else list(map(str, options))


def test_a_default_is_no_change_however_it_is_spelled():
    command = "llama-server -m a.gguf -ub 512 --flash-attn=auto --mmap --top-p 0.950 --port 9"
    assert changed("llama.cpp", command, LLAMA_ARG_BATCH="2048", CUDA_LAUNCH_BLOCKING="0") == []
    assert changed("vllm", "python vllm serve m --no-enforce-eager --dtype auto") == []


def test_flags_and_variables_that_differ():
    command = "llama-server -m a.gguf -fa off -nr --a-new-flag 3"
    assert changed("llama.cpp", command, LLAMA_ARG_UBATCH="1", HOME="/h", CUDA_VERSION="13") == [
        *("LLAMA_ARG_UBATCH=1", "-fa off", "-nr", "--a-new-flag 3")
    ]


def test_a_flag_overrides_its_variable():
    assert changed("llama.cpp", "llama-server -ub 512", LLAMA_ARG_UBATCH="1") == []


def test_a_wrapper_is_not_the_engine():
    assert changed("vllm", "docker-proxy -proto tcp -container-port 8000") is None
    assert changed("vllm", "python -X dev -m vllm.entrypoints.openai.api_server") == []


def test_no_secret_path_or_prompt_is_stored():
    command = (
        "vllm serve m --api-key hunter2abc --chat-template Hello --lora-modules a=/home/me/a "
        '--new-thing Zx81Qw7Lp0Ty5Mn3 --kv-transfer-config {"password":"opensesame"}'
    )
    assert changed("vllm", command, VLLM_API_KEY="hunter2abc", VLLM_NEW="sk-abcdefgh12345678") == [
        *("VLLM_NEW", "--chat-template", "--lora-modules", "--new-thing", "--kv-transfer-config")
    ]


@given(st.lists(st.text(max_size=12) | st.from_regex(r"--?[a-z.]{1,6}(=.{0,5})?", fullmatch=True)))
def test_any_command_line_is_read(words):
    for option in changed_options(engine_named("llama.cpp"), ["llama-server", *words], {}):
        assert option.given_as in " ".join(words) and "/" not in (option.value or "")


@given(st.text("-ab ,\n()[|]default:1", max_size=200))
def test_any_help_text_is_read(text):
    assert all(option.names[0].startswith("-") for option in parse_help(text))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("--cpu-offload-gb", Kind.OFFLOAD),
        ("--kv-offloading-size", Kind.KV_TRANSFER),
        ("--max-num-batched-tokens", Kind.CHUNKS),
        ("--cache-type-k", Kind.ATTENTION),
        ("CUDA_LAUNCH_BLOCKING", Kind.DEBUG),
        ("--logits-processors", Kind.SAMPLING),
        ("response_format", Kind.GRAMMAR),
        ("--served-model-name", Kind.INERT),
    ],
)
def test_what_an_option_can_move(name, kind):
    assert kind_of(name) is kind


def test_the_lab_draws_nothing_that_deletes_downloads_or_connects():
    names = (
        *("--delete-ckpt-after-loading", "--enable-trace", "--tools", "--fim-qwen-7b-default"),
        *("VLLM_NO_USAGE_STATS", "--port", "--enable-grpc", "--tensor-parallel-size", "--prio"),
        *("--checkpoint-prepare-on-startup", "SGLANG_KILLPG_ON_SCHEDULER_EXCEPTION", "--repack"),
    )
    options = [EngineOption((name,), is_switch=True) for name in names]
    assert drawable(options) == options[-1:]


def test_a_variable_is_unset_wherever_it_came_from(monkeypatch):
    command, change = ("env", "A=1", "B=2", "vllm", "serve"), Change(unset=("A",))
    assert apply_change(command, change) == ("env", "B=2", "vllm", "serve")
    monkeypatch.setenv("A", "1")
    assert apply_change(("vllm", "serve"), change) == ("env", "-u", "A", "vllm", "serve")


@pytest.mark.llama
def test_the_stored_defaults_are_llama_cpps_own():
    assert stated_by("llama.cpp") == defaults_of("llama.cpp")


def test_an_engine_that_is_started_as_a_module_has_its_options_read():
    command = ["python3", "-m", "vllm.entrypoints.cli.main", "serve", "m", "--enforce-eager"]
    assert list(map(str, changed_options(engine_named("vllm"), command, {}))) == ["--enforce-eager"]


@pytest.mark.parametrize(
    ("name", "value", "kind", "moves"),
    [
        ("--batch-size", "2", Kind.CHUNKS, True),
        ("--poll-batch", "1", Kind.CHUNKS, False),
        ("-O0", "", Kind.GRAPHS, True),
        ("--compilation-config", '{"cudagraph_mode": "NONE"}', Kind.GRAPHS, True),
        ("--compilation-config", '{"custom_ops": ["none"]}', Kind.GRAPHS, False),
    ],
)
def test_an_option_can_move_what_its_name_or_its_keys_say(name, value, kind, moves):
    assert can_move(name, value, kind) is moves
