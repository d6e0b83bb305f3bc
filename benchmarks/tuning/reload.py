"""Has a server with a table reload its weights, and compares it with one that started on them.

Usage, in vLLM's Python on a Hopper GPU: reload.py MODEL TABLE OUT

MODEL is a folder with gpt-oss-20b's config.json and a tokenizer. Two random checkpoints of two
layers go into OUT.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.request import Request, urlopen

import torch
from safetensors.torch import save_file

from stallscope.lab.servers import free_port
from stallscope.launch.plugin import plugin_site

LAYERS, VOCABULARY, WIDTH, EXPERTS = 2, 8192, 2880, 32
PROMPT_TOKENS = (4, 8, 16, 30, 60, 200)
# Of the median logprob. Rounding moves it by about 0.02.
LIMIT = 0.1


def normal(*sides):
    return (torch.randn(sides) / sides[-1] ** 0.5).bfloat16()


def layer_weights():
    sides = {"q": (4096, WIDTH), "k": (512, WIDTH), "v": (512, WIDTH), "o": (WIDTH, 4096)}
    dense = {f"self_attn.{name}_proj": own for name, own in sides.items()}
    for name, own in (dense | {"mlp.router": (EXPERTS, WIDTH)}).items():
        yield from ((f"{name}.weight", normal(*own)), (f"{name}.bias", normal(own[0])))
    for name, rows in (("gate_up_proj", 2 * WIDTH), ("down_proj", WIDTH)):
        groups, name = (EXPERTS, rows, WIDTH // 32), f"mlp.experts.{name}"
        yield f"{name}_blocks", torch.randint(256, (*groups, 16), dtype=torch.uint8)
        yield f"{name}_scales", torch.randint(119, 122, groups, dtype=torch.uint8)
        yield f"{name}_bias", normal(EXPERTS, rows)
    yield "self_attn.sinks", normal(64)
    for name in ("input", "post_attention"):
        yield f"{name}_layernorm.weight", torch.ones(WIDTH).bfloat16()


def checkpoint(model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": LAYERS, "layer_types": config["layer_types"][:LAYERS]}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
    weights = {f"model.layers.{n}.{k}": v for n in range(LAYERS) for k, v in layer_weights()}
    weights["model.embed_tokens.weight"] = torch.randn(VOCABULARY, WIDTH).bfloat16()
    weights["model.norm.weight"] = torch.ones(WIDTH).bfloat16()
    weights["lm_head.weight"] = 2 * normal(VOCABULARY, WIDTH)
    save_file(weights, folder / "model.safetensors")
    return folder


@contextmanager
def serving(folder, **variables):
    port = free_port()
    command = (
        f"vllm serve {folder} --served-model-name m --host 127.0.0.1 --port {port} "
        "--attention-backend TRITON_ATTN --max-model-len 256 --max-num-seqs 4 "
        "--no-enable-prefix-caching --gpu-memory-utilization 0.02 "
        "--kv-cache-memory-bytes 100000000 --cudagraph-capture-sizes 4 8 16 32 64"
    )
    with plugin_site(os.environ) as paths, (folder / "server.log").open("w") as log:
        environment = os.environ | paths | variables
        process = subprocess.Popen(command.split(), env=environment, stdout=log, stderr=log)

        def post(path, **body):
            url, headers = f"http://127.0.0.1:{port}{path}", {"Content-Type": "application/json"}
            while process.poll() is None:
                try:
                    with urlopen(Request(url, json.dumps(body).encode(), headers)) as reply:
                        return json.load(reply)
                except URLError as error:
                    if not isinstance(error.reason, ConnectionError):
                        raise
                    time.sleep(1)
            raise RuntimeError(f"the server has ended; see {log.name}")

        try:
            yield post
        finally:
            process.terminate()
            process.wait()


def differences(one, other):
    def logprobs(post, prompt):
        reply = post("/v1/completions", prompt=prompt, max_tokens=1, echo=True, logprobs=1)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]

    for tokens in PROMPT_TOKENS:
        prompt = random.Random(tokens).choices(range(100, VOCABULARY), k=tokens)
        pairs = zip(logprobs(one, prompt), logprobs(other, prompt), strict=True)
        yield round(statistics.median(abs(a - b) for a, b in pairs), 3)


if __name__ == "__main__":
    model, table, out = map(Path, sys.argv[1:])
    old, new = (checkpoint(model, out / name) for name in ("old", "new"))
    with ExitStack() as stack:
        variables = {"STALLSCOPE_TABLE": str(table), "VLLM_SERVER_DEV_MODE": "1"}
        tuned, fresh = map(stack.enter_context, (serving(old, **variables), serving(new)))
        print(f"At {PROMPT_TOKENS} tokens, before the reload: {list(differences(tuned, fresh))}")
        tuned("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(new)})
        print("After it:", after := list(differences(tuned, fresh)))
        assert max(after) < LIMIT
