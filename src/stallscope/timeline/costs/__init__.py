"""Sets a load's steps against what they should cost, and finds where any excess goes."""
