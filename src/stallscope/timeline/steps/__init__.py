"""The probe's steps: their batches, and what each lost on the host and the device."""
