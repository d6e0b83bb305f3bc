"""The lab's cases. A seed fixes a case's kind, strength, timing, load and injection."""
