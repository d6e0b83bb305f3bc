"""The fields of a request that a trial can leave out."""

from collections.abc import Iterable

from stallscope.engines.option_kinds import Kind, kind_of

# Stands for a `model` that names a LoRA adapter.
ADAPTER = "adapter"

# These say what is asked and how much of it, or only how it is sent and counted.
_NEEDED = {
    *("model", "messages", "prompt", "max_tokens", "max_completion_tokens", "n_predict"),
    *("ignore_eos", "stream", "stream_options", "timings_per_token", "cache_prompt", "cache_salt"),
    *("user", "rid", "request_id", "metadata", "store", "system", "max_output_tokens"),
}
# A server refuses one of these without the others.
_TOGETHER = ({"logprobs", "top_logprobs"}, {"tools", "tool_choice", "parallel_tool_calls"})


def group_fields(names: Iterable[str]) -> list[frozenset[str]]:
    """Those that are left out together. The likeliest to be costly come first."""
    left = set(names) - _NEEDED
    groups = {
        frozenset(left & next((group for group in _TOGETHER if name in group), {name}))
        for name in left
    }

    def likelihood(group: frozenset[str]) -> tuple[bool, bool, str]:
        kinds = set(map(kind_of, group))
        return Kind.GRAMMAR not in kinds, Kind.SAMPLING not in kinds, min(group)

    return sorted(groups, key=likelihood)
