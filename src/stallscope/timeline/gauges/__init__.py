"""Request counts, waits and stalls where no request has times of its own."""
