"""Runs against runs: ratios with intervals, what else differs, and whether the answers agree."""
