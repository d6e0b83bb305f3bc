"""Why one side takes longer than the other: term by term, each tied to a difference."""
