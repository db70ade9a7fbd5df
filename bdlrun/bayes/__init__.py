"""The posterior that every method aims at: network, prior, likelihood and data."""
