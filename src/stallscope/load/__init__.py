"""Workloads, arrivals and the streaming client."""
