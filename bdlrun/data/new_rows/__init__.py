"""Readers of the rows that a posterior predicts for: files, folders, frames and arrays."""
