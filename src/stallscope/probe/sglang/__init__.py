"""Where the probe's parts hook into SGLang."""
