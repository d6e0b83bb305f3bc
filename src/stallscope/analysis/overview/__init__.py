"""A run thinned to what a page can show. Times are seconds since the load began."""
