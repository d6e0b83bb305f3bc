"""From an analysis to findings, one file for each family of causes."""
