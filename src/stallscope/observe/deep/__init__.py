"""The sources of `--deep`, which need root but no restart of the server."""
