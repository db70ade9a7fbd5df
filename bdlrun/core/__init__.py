"""What everything else stands on: the module as a function, rows, devices, randomness and files."""
