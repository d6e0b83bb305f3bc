"""A real run's sample, as it would be at other speeds."""

from dataclasses import replace

import msgspec


def with_stages(sample, *changes):
    """A stage for each change, which is a factor on its times and other fields."""
    (stage,), stages = sample.stages, []
    for width, (factor, fields) in enumerate(changes, stage.width):
        times = {
            name: factor * values for name, values in vars(stage.served).items() if "_" in name
        }
        served = replace(stage.served, **times | {"prompt_tokens": stage.served.prompt_tokens})
        served = replace(served, tokens=served.tokens * fields.get("tokens", 1))
        level = msgspec.structs.replace(stage.stage, concurrency=width)
        others = {name: value for name, value in fields.items() if name != "tokens"}
        stages.append(replace(stage, served=served, stage=level, **others))
    return replace(sample, stages=tuple(stages))
