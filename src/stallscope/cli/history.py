"""The command that reads the past from Prometheus."""

from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, takes
from stallscope.cli.output import Form

_TOKEN = "The variable that holds the token or password."


@takes(
    argument("url", str, "PROMETHEUS_URL", "Prometheus, Thanos, Mimir or VictoriaMetrics."),
    option("--start", str, "TIME", "RFC 3339, or how long ago, such as 7d.", "24h before the end"),
    option("--end", str, "TIME", "The same. A time without a zone is UTC.", "now"),
    option("--match", list[str], "LABEL=VALUE", "Only the engines with this label."),
    o.client("--api-key-env", str, "NAME", _TOKEN, "STALLSCOPE_PROMETHEUS_TOKEN"),
    o.client("--user", str, "NAME", "Send that as this user's password."),
    o.HEADER,
    o.CA_FILE,
    *o.NEW_RUN,
)
def history(form: Form, **given: Any) -> None:
    """Find in Prometheus's series when servers were slow, and why."""
    from stallscope.cli.live import live_view

    with live_view("Contacting Prometheus") as view:
        result = stallscope.history(progress=view.show, **given)
    output.print_result(result, form)
