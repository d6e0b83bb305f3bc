"""Each builds the timeline from one kind of signal."""
