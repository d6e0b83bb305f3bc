"""Real engines and real faults, to show and to test the diagnosis."""
