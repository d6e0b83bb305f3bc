"""One engine's scheduler: continuous batching, chunked prefill, the KV cache and preemption.

It is one loop over local variables, since each call or attribute costs a tenth of a request's time.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from enum import IntEnum
from heapq import heapify, heappop, heappush

from stallscope.whatif.api_server import ApiServer, Inbox
from stallscope.whatif.jobs import Job, Limits, Pace, Served, StepTimes, in_small_passes
from stallscope.whatif.prefix_cache import PrefixCache

_TIE_S = 1e-9


class Held(IntEnum):
    """Why a request that was ready was left out of a step."""

    NOT = 0
    SLOTS = 1
    KV_CACHE = 2
    BATCH_TOKENS = 3


def schedule(
    jobs: Sequence[Job],
    limits: Limits,
    times: StepTimes,
    pace: Pace | None,
    inbox: Inbox,
    served: Served,
    engine: int,
    ended: Callable[[int, float], None] | None,
) -> Generator[float, bool, None]:
    """An only engine runs until its inbox is empty. One of several yields the time at which its
    steps will end, and is sent whether a request came before that."""
    among_others, log = len(served.steps) > 1, served.steps[engine].extend
    api, arrived_s = ApiServer(jobs, times, inbox, served, ended), served.arrived_s
    firsts, lasts = api.firsts, api.lasts
    not_held, for_slots, for_kv_cache, for_batch_tokens = map(int, Held)
    slots, budget, block = limits.slots, limits.batch_tokens, limits.block_tokens or 1
    mixes, overlaps, use = limits.mixed_steps, limits.overlaps, limits.kv_use
    # The KV cache is counted in tokens of the layers that keep the whole context.
    capacity, slack = limits.kv_tokens / use.token, use.fixed / use.token
    windowed, window, in_windows = use.windowed / use.token, use.window_tokens, 0.0
    decode_s, mixed_s, sequence_s = times.decode_s, times.mixed_s, times.sequence_s
    context_s, pair_s, prompt_s = times.context_s, times.pair_s, times.prompt_s
    prefill_floor_s, graph_floor_s = times.prefill_floor_s, times.graph_floor_s
    graph_tokens, launch_sequence_s = times.graph_tokens, times.launch_sequence_s
    mixed_sequence_s, few_tokens = sequence_s + times.beside_prefill_s, limits.few_tokens
    small_token_s, fails = times.small_token_s, limits.fails_when_full
    request_s, streaming_s, late = times.request_s, times.streaming_s, limits.late_tokens
    cache, caches = PrefixCache(), limits.caches_prefixes
    shares = caches and any(job.segments for job in jobs)
    waiting = deque[int]()
    # By the order of admission, with the step of the last token once that is known.
    running: dict[int, int] = {}
    starting: list[tuple[int, int]] = []
    decoding: list[tuple[int, int]] = []
    # Of a preempted request: the steps that it will have left, and when it stopped.
    preempted: dict[int, tuple[int, float]] = {}
    # A prompt whose chunks are under way: its request, its tokens so far, and all of them.
    chunked, chunked_at, chunked_of = -1, 0.0, 0.0
    now_s = -math.inf
    work_s = step_s = 0.0
    # How long before the end of a step the host is free to launch the next.
    lead_s = 0.0
    # The tokens that the running requests have yet to make, if the engine `reserves` them.
    answers, reserves = 0.0, limits.reserves_answers
    batch: float = 0
    context: float = 0
    step = just_ended = 0
    after_prefill = False

    while True:
        if not running:
            if not (late and waiting):
                api.hand_over()
            while not (waiting or inbox):
                if not among_others:
                    served.work_s = work_s
                    return
                yield math.inf
            now_s = max(now_s, arrived_s[waiting[0]] if waiting else api.wake_s())
            just_ended, lead_s = 0, 0.0
        if inbox and inbox[0][0] <= now_s:
            api.take_in(now_s, batch, step_s, waiting)

        # Each of llama.cpp's slots has its own copy of a shared prefix.
        saved = 0 if fails else cache.shared_tokens
        free = capacity - context - chunked_of - slack * len(running) + saved - in_windows
        held = not_held
        while free < batch and len(running) > 1 and not fails:
            index, last_step = running.popitem()
            job, held = jobs[index], for_kv_cache
            if index == chunked:
                kept, free, chunked, chunked_of = chunked_at, free + chunked_of, -1, 0
            else:
                decoding.remove((last_step, index))
                heapify(decoding)
                kept = job.prompt_tokens + (job.decode_steps - last_step + step) * job.sequences
                batch, context, free = batch - job.sequences, context - kept, free + kept
                preempted[index] = last_step - step - 1, now_s
            if caches:
                free -= cache.shared_tokens
                cache.release(job.segments, (index, max(int(kept) - _tokens_in(job), 0)))
                free += cache.shared_tokens
            in_window = windowed * _in_window(job, window)
            free, in_windows = free + slack + in_window, in_windows - in_window
            waiting.appendleft(index)
            served.preemptions += 1

        room = budget - batch if mixes else budget
        tokens = pairs = few_pairs = extra_s = 0.0
        prefilled, chunks = [], []
        if chunked >= 0 and room > 0:
            tokens = min(chunked_of - chunked_at, room)
            pairs = tokens * (chunked_at + tokens / 2)
            few_pairs, chunks = pairs * (tokens < few_tokens), [tokens]
            chunked_at += tokens
            if chunked_at >= chunked_of:
                prefilled.append(chunked)
                chunked, chunked_of = -1, 0
        known_s = now_s - lead_s
        while waiting and not held and arrived_s[waiting[0]] <= known_s:
            if len(running) + just_ended >= slots:
                held = for_slots
                break
            if tokens >= room:
                held = for_batch_tokens
                break
            job = jobs[index := waiting[0]]
            length: float = job.prompt_tokens
            if preempted and index in preempted:
                length += (job.decode_steps - preempted[index][0]) * job.sequences
            cached: float = job.cached_tokens
            needed = length + slack
            if windowed:
                # A chunk's tokens leave the window only after its step.
                needed += windowed * max(min(length, window + room), _in_window(job, window))
            if shares or cache.idle:
                cache.trim(free)
                found, in_use = cache.find((*job.segments, (index, int(length) - _tokens_in(job))))
                found -= found % block
                cached, needed = min(max(cached, found), length - 1), needed - in_use
            lacks = needed > free - batch or (reserves and needed + answers + _answer(job) > free)
            if lacks and running and not fails:
                held = for_kv_cache
                break
            if shares or cache.idle:
                cache.hold(job.segments)
                cache.forget(index)
            if cached and index not in preempted:
                served.cached_tokens += int(cached)
            waiting.popleft()
            if windowed:
                in_windows += windowed * _in_window(job, window)
            if reserves:
                answers += _answer(job)
            running[index], free = 0, free - needed
            if job.lag_steps:
                heappush(starting, (step + job.lag_steps, index))
                continue
            new = length - cached
            if tokens + new > room:
                new = room - tokens
                chunked, chunked_at, chunked_of = index, cached + new, length
            else:
                prefilled.append(index)
            tokens += new
            pairs += new * (cached + new / 2)
            if new < few_tokens:
                few_pairs += new * (cached + new / 2)
            chunks.append(new)
        if starting and not (decoding or prefilled):
            step = max(step, starting[0][0])
        while starting and starting[0][0] <= step:
            prefilled.append(heappop(starting)[1])

        if prefilled or tokens:
            steps, beside = (1, batch) if mixes and decoding else (0, 0)
            step_s = mixed_s[int(tokens) + beside] + pair_s * pairs + prompt_s * len(prefilled)
            step_s += context_s * few_pairs
            if small_token_s:
                step_s += small_token_s * in_small_passes(chunks, equal=limits.equal_passes)
            if steps:
                step_s += mixed_sequence_s * batch + context_s * context
            if pace:
                own_s = [jobs[i].prefill_s for i in prefilled if not jobs[i].prefilled_elsewhere]
                step_s = max(step_s + sum(own_s), prefill_floor_s if own_s else 0.0)
                extra_s = pace.time_at(work_s + step_s) - pace.time_at(work_s) - step_s
                lead_s = step_s * overlaps
            else:
                floor_s = graph_floor_s if tokens + beside <= graph_tokens else prefill_floor_s
                floor_s += launch_sequence_s * beside
                step_s = step_s if step_s > floor_s - lead_s else floor_s - lead_s
                # The host takes the last step's tokens only when it has launched this one.
                if overlaps:
                    api.passed_s = max(api.passed_s, now_s - lead_s + floor_s)
                lead_s = (lead_s + step_s - floor_s) * overlaps
                lead_s = lead_s if lead_s < step_s else step_s
            if firsts or lasts:
                if late:
                    api.passed_s = max(api.passed_s, now_s + step_s)
                api.hand_over()
            end_s, spent_s = now_s + step_s + extra_s, step_s
            while among_others and (yield end_s):
                pass
        elif decoding:
            if after_prefill and lead_s < times.decode_launch_s:
                now_s += times.decode_launch_s - lead_s
                api.passed_s = max(api.passed_s, now_s)
            beside, step_s = batch, decode_s[batch] + sequence_s * batch + context_s * context
            if firsts or lasts:
                if late:
                    api.passed_s = max(api.passed_s, now_s + step_s)
                api.hand_over()
            most = decoding[0][0] - step
            if starting:
                most = min(most, starting[0][0] - step)
            if most * batch > free:
                most = max(int(free / batch), 1)
            if just_ended and held == for_slots:
                most = 1
            while True:
                steps = most
                if not held and (waiting or inbox) and step_s > 0:
                    due_s = arrived_s[waiting[0]] if waiting else inbox[0][0]
                    if not waiting:
                        due_s += request_s
                    until_s = due_s - now_s
                    if pace:
                        until_s = pace.work_at(pace.time_at(work_s) + until_s) - work_s
                    if until_s < steps * (step_s + context_s * batch * steps):
                        # Steps grow with the context. Too few only mean one more turn of the loop.
                        mean_s = step_s + context_s * batch * max(until_s / step_s, 0) / 2
                        steps = min(max(math.ceil(until_s / mean_s - _TIE_S) + overlaps, 1), most)
                spent_s = steps * (step_s + context_s * batch * (steps - 1) / 2)
                end_s = now_s + spent_s
                if pace:
                    end_s = now_s + pace.time_at(work_s + spent_s) - pace.time_at(work_s)
                if not (among_others and (yield end_s)):
                    break
            step_s = spent_s / steps
            lead_s = step_s * overlaps
        else:
            continue

        log((end_s, step_s, steps, beside, context, tokens, held))
        now_s, work_s, after_prefill = end_s, work_s + spent_s, tokens > 0
        passed_s = api.passed_s + streaming_s * beside * steps
        api.passed_s = passed_s if passed_s > now_s else now_s
        step, context, just_ended = step + steps, context + steps * batch, 0
        answers -= steps * batch
        for index in prefilled:
            job = jobs[index]
            left = job.decode_steps
            if preempted and index in preempted:
                left, stopped_s = preempted.pop(index)
                served.preempted_s[index] = max(served.preempted_s.get(index, 0), now_s - stopped_s)
                context += (job.decode_steps - left) * job.sequences
            else:
                firsts.append(index)
            batch, context = batch + job.sequences, context + job.prompt_tokens
            running[index] = step + left
            heappush(decoding, (step + left, index))
        if fails and context + chunked_at * (chunked >= 0) > capacity:
            for index in running if shares else ():
                cache.release(jobs[index].segments, (index, 0))
            served.failed += running
            firsts += [chunked] * (chunked >= 0)
            lasts += running
            running, decoding, chunked, chunked_of, batch, context = {}, [], -1, 0, 0, 0
        while decoding and decoding[0][0] <= step:
            job = jobs[index := heappop(decoding)[1]]
            length = job.prompt_tokens + job.decode_steps * job.sequences
            if shares:
                cache.trim(capacity - context - chunked_of - in_windows + cache.shared_tokens)
                cache.release(job.segments, (index, int(length) + 1 - _tokens_in(job)))
            if windowed:
                in_windows -= windowed * _in_window(job, window)
            del running[index]
            batch, context = batch - job.sequences, context - length
            just_ended += overlaps or late
            lasts.append(index)


def _answer(job: Job) -> float:
    return job.decode_steps * job.sequences


def _in_window(job: Job, window: int) -> float:
    """Halfway through its answer, which is what it holds on average."""
    return min(job.prompt_tokens + job.decode_steps / 2, window) * job.sequences


def _tokens_in(job: Job) -> int:
    return sum(tokens for _, tokens in job.segments)
