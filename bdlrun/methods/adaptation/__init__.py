"""Measuring the posterior, and tuning a method's steps and scales to it."""
