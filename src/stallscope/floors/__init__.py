"""The least time that a model's step can take on a device."""
