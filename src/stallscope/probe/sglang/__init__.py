"""The probe's hooks into SGLang."""
