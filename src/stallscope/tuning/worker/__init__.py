"""The process that runs the kernels. It has the engine's packages, and it may die."""
