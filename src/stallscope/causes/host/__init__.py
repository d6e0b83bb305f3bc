"""What the host takes from an engine. These need no requests, so `watch` uses them too."""
