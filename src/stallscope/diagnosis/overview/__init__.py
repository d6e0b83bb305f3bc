"""The timeline of a load, thinned for the page."""
