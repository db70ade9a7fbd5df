"""The problem that every method aims at: training rows, a network, a prior and a likelihood."""
