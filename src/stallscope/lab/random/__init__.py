"""The second lab, whose faults are drawn from each engine's own options."""
