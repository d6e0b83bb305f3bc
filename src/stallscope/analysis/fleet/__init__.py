"""Several replicas behind a router, and several ranks of one engine."""
