"""Records a server or a job without sending it load, for as long as it is asked to."""
