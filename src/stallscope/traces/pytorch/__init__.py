"""The JSON of the PyTorch profiler, which its library Kineto writes."""
