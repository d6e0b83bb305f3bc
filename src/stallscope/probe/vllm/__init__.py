"""The probe's hooks into vLLM."""
