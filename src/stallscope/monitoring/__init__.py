"""Reads the past from Prometheus, or from files saved from it or from Grafana."""
