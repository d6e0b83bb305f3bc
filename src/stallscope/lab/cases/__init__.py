"""The lab's cases. A seed decides all of one: its kind, strength, timing, load and injection."""
