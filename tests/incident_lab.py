"""Injects incidents into real engines while Prometheus scrapes them, cAdvisor and node-exporter.

Usage, as root in a network namespace of its own: incident_lab.py OUT SEED [INCIDENTS_EACH]

llama.cpp and vLLM each have one CPU, which is labelled as a node. OUT gets Prometheus's data, and
`truth.json` with each period and what its clients measured. It needs cgroups of version 1.
"""

import asyncio
import json
import math
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from monitoring import prometheus

from stallscope.engines.address import parse_address
from stallscope.lab import faults
from stallscope.lab.cgroups import tree_of
from stallscope.lab.downloads import fetch_gguf
from stallscope.lab.page_cache import page_out, private_copy
from stallscope.lab.processes import child
from stallscope.lab.servers import free_port, llama_command, starting, vllm_cpu_command
from stallscope.lab.timing import Timing, switched
from stallscope.load.background import Background
from stallscope.observe.cgroup_mounts import cgroups_of

SCRAPE_S = 15
VLLM = Path(__file__).parents[1] / ".venv-vllm/bin/vllm"
MOST_USERS = 24


@dataclass(frozen=True)
class Traffic:
    """Each user waits for an answer, and then thinks. `prefixes` of 0 gives each prompt its own."""

    users: int
    think_s: float
    prefix: int
    prompt: int
    output: int
    prefixes: int = 1
    choices: int = 1
    refused: float = 0.0


class Replica:
    def __init__(self, name, cpu, command, traffic, rng):
        self.name, self.cpu, self.command, self.rng = name, cpu, command, rng
        self.traffic = self.usual = traffic
        self.port, self.answers, self.ended = free_port(), [], threading.Event()
        self.cgroup = Path(cgroups_of(os.getpid()).cpu[0].directory, name)
        self.accounts = Path(str(self.cgroup).replace("/cpu/", "/cpuacct/", 1))
        self.running = ExitStack()

    def start(self, *flags):
        self.running.close()
        joining = f'echo $$ | tee {self.cgroup}/tasks {self.accounts}/tasks; exec "$@"'
        command = ["sh", "-c", joining, "sh", *self.command, *flags]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        self.server = self.running.enter_context(starting(command, self.port, cpus={self.cpu}))()

    def ask(self, rng, traffic, user):
        def tokens(count, source):
            return source.choices(range(100, 9000), k=count)

        def about(count):
            return round(count * rng.uniform(0.6, 1.4))

        source = Random(user % traffic.prefixes) if traffic.prefixes else rng
        prompt = tokens(traffic.prefix, source) + tokens(about(traffic.prompt), rng)
        body = {"model": "smollm2", "prompt": prompt, "max_tokens": about(traffic.output)}
        body |= {"ignore_eos": True, "temperature": 0}
        if traffic.choices > 1:
            body |= {"n": traffic.choices, "temperature": 1, "logprobs": 20}
        if rng.random() < traffic.refused:
            body["max_tokens"] = 10**6
        began = time.time()
        with suppress(OSError):
            address = parse_address(f"127.0.0.1:{self.port}")
            if address.post("/v1/completions", 120, json.dumps(body).encode()).status == 200:
                return began, time.time() - began, body["max_tokens"]
        self.ended.wait(0.3)
        return None

    def be_user(self, user, rng):
        while not self.ended.is_set():
            if user >= self.traffic.users:
                self.ended.wait(0.5)
                continue
            tide = 1 + 0.25 * math.sin(time.time() / 70)
            self.ended.wait(min(rng.expovariate(1 / self.traffic.think_s) * tide, 15))
            if user < self.traffic.users and (answer := self.ask(rng, self.traffic, user)):
                self.answers.append(answer)

    @contextmanager
    def with_traffic(self, **changes):
        self.traffic = replace(self.usual, **changes)
        yield
        self.traffic = self.usual

    @contextmanager
    def with_quota(self, cpus):
        (self.cgroup / "cpu.cfs_quota_us").write_text(str(round(cpus * 100_000)))
        try:
            yield
        finally:
            (self.cgroup / "cpu.cfs_quota_us").write_text("-1")

    @contextmanager
    def restarted(self, *flags):
        self.start(*flags)
        yield
        if flags:
            self.start()


def surge(at):
    return at.with_traffic(users=at.rng.randint(14, MOST_USERS), think_s=0.2)


def quota(at):
    return at.with_quota(at.rng.uniform(0.2, 0.4))


def neighbours(at):
    program = at.rng.choice([faults.SPINNING, faults.COPYING, faults.CALLING])
    return faults.busy_loops(at.cpu, at.rng.randint(2, 4), program)


def pauses(at):
    stop = faults.stopper([process.pid for process in tree_of(at.server.pid)])
    return switched(stop, Timing(at.rng.uniform(0.4, 0.8), at.rng.uniform(1.0, 2.0), repeats=True))


@contextmanager
def long_prompts(at):
    tokens = at.rng.randint(300, 500) if at.name == "llama" else at.rng.randint(1100, 1400)
    theirs, over = replace(at.usual, prefix=0, prompt=tokens, output=2), threading.Event()

    def send(rng):
        while not over.wait(rng.uniform(0.2, 0.8)):
            at.ask(rng, theirs, 0)

    threading.Thread(target=send, args=[Random(at.rng.random())], daemon=True).start()
    yield
    over.set()


def paging(at):
    every_s = at.rng.uniform(0.08, 0.15)

    async def evict():
        while True:
            page_out(at.server.pid, Path(at.command[2]))
            await asyncio.sleep(every_s)

    return Background(evict)


def slower_start(at):
    threads = str(at.rng.randint(20, 32))
    return at.restarted("--threads", threads, "--threads-batch", threads)


@contextmanager
def killed(at):
    at.running.close()
    yield
    at.start()


def large_contexts(at):
    return at.with_traffic(users=8, prefixes=8, think_s=0.5, output=at.rng.randint(80, 120))


def unshared_prefix(at):
    return at.with_traffic(prefixes=0)


def bad_requests(at):
    return at.with_traffic(refused=at.rng.uniform(0.3, 0.6))


def many_choices(at):
    return at.with_traffic(choices=at.rng.randint(6, 8))


ON_BOTH = {
    surge: "queueing",
    quota: "cpu-quota",
    neighbours: "cpu-contention",
    pauses: "process-paused",
    long_prompts: "prefill-interference",
}
CAUSES = {
    "llama": ON_BOTH | {paging: "page-faults", slower_start: "slow-steps", killed: "server-down"},
    "vllm": ON_BOTH
    | {large_contexts: "kv-preemption", unshared_prefix: "prefix-cache-miss"}
    | {bad_requests: "failed-requests", many_choices: "heavy-sampling"},
}
QUIET = {
    "nothing": lambda at: nullcontext(),
    "one more user": lambda at: at.with_traffic(users=at.usual.users + 1),
    "one user": lambda at: at.with_traffic(users=1),
    "longer answers": lambda at: at.with_traffic(
        output=2 * at.usual.output, think_s=2 * at.usual.think_s
    ),
    "a loose quota": lambda at: at.with_quota(1.5),
    "a restart": lambda at: at.restarted() if at.name == "llama" else nullcontext(),
}


def period(at, kind, cause, condition, length_s):
    with condition:
        start_s = time.time()
        time.sleep(length_s)
        end_s = time.time()
    print(f"{time.strftime('%X')} {at.name}: {kind} ended", flush=True)
    return {"replica": at.name, "kind": kind, "cause": cause, "start_s": start_s, "end_s": end_s}


def go_through(at, count, done):
    """Returns the periods, each with the mean time that its clients waited for a token."""
    rng, causes = at.rng, CAUSES[at.name]
    kinds = rng.sample(list(causes), len(causes)) + rng.choices(list(causes), k=count)
    with ExitStack() as stack:
        for directory in (at.cgroup, at.accounts):
            directory.mkdir(parents=True)
            stack.callback(directory.rmdir)
        stack.enter_context(at.running)
        stack.callback(at.ended.set)
        at.start()
        for user in range(MOST_USERS):
            threading.Thread(
                target=at.be_user, args=[user, Random(rng.random())], daemon=True
            ).start()
        periods = [period(at, "nothing", None, nullcontext(), 90)]
        for kind in kinds[:count]:
            periods.append(period(at, kind.__name__, causes[kind], kind(at), rng.uniform(45, 75)))
            quiet = rng.choice(list(QUIET))
            periods.append(period(at, quiet, None, QUIET[quiet](at), rng.uniform(75, 90)))
        # A server that stopped earlier than the other would be one more outage.
        done.wait()
    for one in periods:
        own = [a for a in at.answers if one["start_s"] <= a[0] < one["end_s"]]
        one["token_s"] = sum(a[1] for a in own) / sum(a[2] for a in own) if own else None
    return periods


def scrape_config(replicas, cadvisor_port, node_port):
    """With the labels that Kubernetes would add."""

    def job(name, port, labels, *rules):
        static = [{"targets": [f"127.0.0.1:{port}"], "labels": labels}]
        return {"job_name": name, "static_configs": static, "metric_relabel_configs": rules}

    def keep(label, pattern):
        return {"source_labels": [label], "regex": pattern, "action": "keep"}

    jobs = []
    for at in replicas:
        pod, node = {"namespace": "llm", "pod": f"{at.name}-0"}, {"node": f"node-{at.cpu}"}
        own_cpu = [keep("cpu", f"{at.cpu}|" if at.name == "llama" else str(at.cpu))]
        # The engines have no memory cgroups of their own.
        own_cgroup = [keep("id", f".*/{at.name}"), keep("__name__", "container_(spec_)?cpu.*")]
        jobs += [
            job(at.name, at.port, pod | node),
            job(f"kubelet-{at.cpu}", cadvisor_port, pod | node, *own_cgroup),
            job(f"node-{at.cpu}", node_port, node, *own_cpu),
        ]
    return {"global": {"scrape_interval": f"{SCRAPE_S}s"}, "scrape_configs": jobs}


def record(out, seed, count):
    out.mkdir(parents=True)
    model, rng = private_copy(fetch_gguf(), out / "model.gguf"), Random(seed)
    cut = "--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers":3}'
    cache = "--block-size=32", "--num-gpu-blocks-override=128"
    commands = llama_command(model=model), vllm_cpu_command(VLLM, *cut, *cache, slots=8)
    traffic = Traffic(4, rng.uniform(5, 7), 0, 16, 14), Traffic(4, rng.uniform(4, 6), 768, 32, 20)
    replicas = [
        Replica(name, cpu, commands[cpu], traffic[cpu], Random(rng.random()))
        for cpu, name in enumerate(CAUSES)
    ]
    cadvisor_port, node_port, nowhere = free_port(), free_port(), out / "none.sock"
    cadvisor = [
        *("cadvisor", "-listen_ip=127.0.0.1", f"-port={cadvisor_port}", "-docker_only"),
        *(f"-docker=unix://{nowhere}", f"-containerd={nowhere}", "-housekeeping_interval=5s"),
        "-allow_dynamic_housekeeping=false",
        "-disable_metrics=disk,diskIO,network,tcp,udp,percpu,sched,process,accelerator",
        f"-raw_cgroup_prefix_whitelist={cgroups_of(os.getpid()).cpu[0].path}",
    ]
    node_exporter = [
        *("prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{node_port}"),
        *("--collector.disable-defaults", "--collector.cpu", "--collector.vmstat"),
    ]
    with (
        child(cadvisor),
        child(node_exporter),
        prometheus(out, scrape_config(replicas, cadvisor_port, node_port)) as url,
        ThreadPoolExecutor() as threads,
    ):
        print(url, flush=True)
        done = threading.Barrier(len(replicas), timeout=900)
        each = threads.map(lambda at: go_through(at, count, done), replicas)
        (out / "truth.json").write_text(json.dumps([one for own in each for one in own], indent=1))
    model.unlink()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    record(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 11)
