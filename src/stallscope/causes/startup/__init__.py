"""Where a server's start went, and which settings it ended up with."""
