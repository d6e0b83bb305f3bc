"""Request time by state, from the lines of a log or the means of a benchmark."""
