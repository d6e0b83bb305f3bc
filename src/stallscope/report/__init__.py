"""Results for people to read: `results` builds a `Document`, and `render` writes it out."""
