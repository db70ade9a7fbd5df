"""Predictions to score against: the published ones, and users' files of them."""
