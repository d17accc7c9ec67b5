"""The front end that runs PTX on the simulated GPU."""
