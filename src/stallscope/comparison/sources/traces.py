"""A trace, as one sample for each kind of step."""

import math
from collections.abc import Iterator

from stallscope.causes.base.registry import CAUSES
from stallscope.comparison.conditions import GRAPH_SHARE, NAMED_KERNELS, Conditions
from stallscope.comparison.metrics import STEP
from stallscope.comparison.samples import RunSample, sample_summary, summary_stage, undiagnosed
from stallscope.comparison.summary import LEAST_SD, Summary, Traffic, known, quotient
from stallscope.diagnosis.trace.analysis import DiagnosedTrace
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.diagnosis.trace.steps import MeanStep
from stallscope.run.manifest import Stage
from stallscope.timeline.trace.names import label_of

SOURCE = "a trace"
# What one step is taken to vary by, and the error of what was taken out as the profiler's cost.
_STEP_SD, _PROFILER_SD = 0.1, 0.25


def sample_trace(trace: DiagnosedTrace) -> Iterator[RunSample]:
    result = trace.result
    removed = abs(math.log(quotient(result.traced_step_ms, result.step_ms) or 1))
    causes = {term: f.cause for f in result.findings[::-1] for term in CAUSES[f.cause].trace_terms}
    for step in trace.mean_steps:
        step_ms = sum(step.terms_ms.values())
        # To a stream that runs alone, a step is the time of a token.
        alone = step.phase == "decode" and step.tokens == 1
        figures = known({STEP: step_ms, "tpot_ms": step_ms * alone}, None)
        sd = math.hypot(LEAST_SD, _STEP_SD / math.sqrt(step.count), _PROFILER_SD * removed)
        summary = Summary(
            SOURCE,
            figures,
            Traffic(prompt_tokens=step.context_tokens or None, batch=step.tokens or None),
            sd={STEP: sd},
            lines={(step.phase, term): ms for term, ms in step.terms_ms.items()},
            # A program's own steps are taken to be alike. Without any, the length is arbitrary.
            load="" if result.steps_from and not step.tokens else None,
            label=f"{step.phase} steps"
            if step.tokens
            else "steps"
            if result.steps
            else "the trace",
            causes=causes,
        )
        stage = summary_stage(summary, Stage(None), {})
        found = undiagnosed(result.run, result.warnings)
        yield sample_summary(found, stage, _conditions(result, step))


def _conditions(result: TraceDiagnosis, step: MeanStep) -> Conditions:
    kernels = {kind: name for kind, name in step.kernels.items() if kind in NAMED_KERNELS}
    found: Conditions = {f"kernel.{kind}": label_of(name) for kind, name in kernels.items()}
    found |= {"host.gpus": result.device} if result.device else {}
    found["server.ranks"] = str(max(len(result.ranks), 1))
    if layers := next((one for one in result.layers if one.phase == step.phase), None):
        found["server.layers"] = str(layers.count)
    if own := next((one for one in result.phases if one.phase == step.phase), None):
        found[GRAPH_SHARE] = own.in_graphs / own.count
    return found
