"""The side of `matmul_ogs` that runs in the engine's process."""
