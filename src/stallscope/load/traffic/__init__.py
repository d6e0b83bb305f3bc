"""What to send, and when: classes of requests, their prompts and their arrivals."""
