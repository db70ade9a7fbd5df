"""What every layer may use: devices, randomness, files, wording, and importing users' code."""
