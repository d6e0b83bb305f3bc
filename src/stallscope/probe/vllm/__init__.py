"""Where the probe's parts hook into vLLM."""
