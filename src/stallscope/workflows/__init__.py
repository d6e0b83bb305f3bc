"""Record, analyse and report: the functions behind the commands."""
