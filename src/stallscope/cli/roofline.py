"""The `roofline` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stallscope
from stallscope.cli import options as o

RESULT_FILE = "roofline.json"

_peak = partial(Option, show_default=False, rich_help_panel="Device")
_step = partial(Option, metavar="N", rich_help_panel="Step")
_type = partial(Option, metavar="TYPE", show_default=False, rich_help_panel="Step")

_MODEL = "A folder, a config.json, a .gguf or .safetensors file, or OWNER/NAME on the hub."
_DEVICE = "One like 'H100 SXM', or cpu or cuda to measure. By default this host's GPU, else cpu."


def roofline(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL)],
    bandwidth_gbs: Annotated[
        float | None, _peak(metavar="X", help="One device's memory bandwidth, in GB/s.")
    ] = None,
    tflops: Annotated[float | None, _peak(metavar="X", help="One device's dense TFLOP/s.")] = None,
    memory_gib: Annotated[
        float | None, _peak(metavar="X", help="One device's memory, in GiB.")
    ] = None,
    device: Annotated[str | None, _peak(metavar="NAME", help=_DEVICE)] = None,
    batch: Annotated[int, _step(help="Sequences that decode; 0 for a prefill alone.")] = 1,
    context: Annotated[int, _step(help="Tokens that each of them has cached.")] = 0,
    prefill_tokens: Annotated[int, _step(help="Tokens of a new prompt in the same step.")] = 0,
    tensor_parallel: Annotated[int, _step(help="Devices that split each layer.")] = 1,
    pipeline_parallel: Annotated[int, _step(help="Stages that split the layers.")] = 1,
    dtype: Annotated[str | None, _type(help="Cast to bfloat16, float16 or float32.")] = None,
    kv_dtype: Annotated[str | None, _type(help="One of those, or fp8, q8_0 or q4_0.")] = None,
    as_json: o.Json = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help=f"Write {RESULT_FILE} and report.html there.")
    ] = None,
    no_html: o.NoHtml = False,
) -> None:
    """Give the least time that a step of a model can take, from its config and headers."""
    from stallscope.cli import output
    from stallscope.cli.result_file import write_result
    from stallscope.workflows.pages import PAGE_FILE, check_replaceable, with_page

    with output.exit_statuses(as_json, html=False):
        result = stallscope.roofline(
            model,
            bandwidth_gbs=bandwidth_gbs,
            tflops=tflops,
            memory_gib=memory_gib,
            device=device,
            batch=batch,
            context=context,
            prefill_tokens=prefill_tokens,
            tensor_parallel=tensor_parallel,
            pipeline_parallel=pipeline_parallel,
            dtype=dtype,
            kv_dtype=kv_dtype,
        )
        if out and not no_html:
            check_replaceable(out / PAGE_FILE)
        if out:
            write_result(result, out / RESULT_FILE)
        if out and not no_html:
            result = with_page(result, out)
    output.print_result(result, as_json)
