"""Showing results: in the terminal, and as tables and figures."""
