"""Work that the engine did at full speed, but could have avoided or done for less."""
