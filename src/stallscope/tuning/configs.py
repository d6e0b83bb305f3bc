"""A layer's configuration is flat. A tile is the part of it that one projection gets."""

from stallscope.run.tuning import Config

Key = tuple[tuple[str, object], ...]


def key_of(config: Config | None) -> Key:
    return tuple(sorted((config or {}).items()))


def for_part(part: str, tile: Config) -> Config:
    return {f"{part}.{knob}" if part else knob: value for knob, value in tile.items()}


def tile_for(part: str, config: Config) -> Config:
    shared = {knob: value for knob, value in config.items() if "." not in knob}
    own = (knob for knob in config if knob.startswith(f"{part}."))
    return shared | {knob.partition(".")[2]: config[knob] for knob in own}


def spelled(config: Config | None) -> str:
    return " ".join(f"{knob}={value}" for knob, value in (config or {}).items()) or "default"
