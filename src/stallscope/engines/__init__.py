"""What each inference engine calls things, translated into one vocabulary."""
