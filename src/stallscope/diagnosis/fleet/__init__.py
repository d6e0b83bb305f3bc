"""What a load's diagnosis adds for several engines."""
