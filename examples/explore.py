# %% [markdown]
# # Looking into a run
#
# `python examples/explore.py RUN`, with a run of `stallscope diagnose`. Jupytext and VS Code open
# this file as a notebook; there, set `run` by hand.

# %%
import sys

import pyarrow.compute as pc

import stallscope

run = sys.argv[1]

# %% [markdown]
# The verdict is an object whose fields are the keys of `--json`.

# %%
diagnosis = stallscope.analyse(run, html=False)
print(diagnosis.verdict)
for finding in diagnosis.findings:
    print(f"{finding.cause}: {finding.lost_share:.0%}, {finding.predicted_speedup:.2f}x if fixed")

# %% [markdown]
# The tables are Arrow, so `.to_pandas()`, Polars and DuckDB take them as they are.

# %%
tables = stallscope.tables(run)
by_state = tables["budget"].group_by("state").aggregate([("seconds", "sum")])
for row in by_state.sort_by([("seconds_sum", "descending")]).to_pylist()[:5]:
    print(f"{row['state']:>14} {row['seconds_sum']:8.1f} s")

# %% [markdown]
# Each request has its own budget. What sets the slowest tenth apart from the rest?

# %%
requests = tables["requests"].filter(pc.field("ok"))
slow = pc.field("e2e_ms") >= pc.quantile(requests["e2e_ms"], 0.9)[0]
tail, rest = requests.filter(slow), requests.filter(~slow)
for name in requests.column_names:
    if name.startswith("phase_"):
        print(f"{name:>18} {pc.mean(tail[name]).as_py():8.1f} {pc.mean(rest[name]).as_py():8.1f}")

# %% [markdown]
# For the rest, open the timeline in Perfetto.

# %%
print(stallscope.export(run, "perfetto", out="trace.json.gz").files)
