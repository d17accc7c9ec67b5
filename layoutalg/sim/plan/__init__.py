"""The front end that runs a plan's program on the simulated GPU."""
