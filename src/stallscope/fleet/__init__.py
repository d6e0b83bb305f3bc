"""Ray actors that record, send load and read traces on a cluster's hosts."""
