"""Devices, their arithmetic, their clock and their random numbers."""
