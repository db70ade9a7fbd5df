"""From draws to numbers: the running predictive, metrics and chain diagnostics."""
