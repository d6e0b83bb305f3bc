"""One module for each cause, named after its id. `base` has what they are made of."""
