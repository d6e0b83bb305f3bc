"""The diagnosis of saved /metrics pages and logs."""
