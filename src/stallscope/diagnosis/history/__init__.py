"""The diagnosis of the past, from the series that a monitoring system kept."""
