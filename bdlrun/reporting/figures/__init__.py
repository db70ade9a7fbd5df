"""Figures from plain arrays. Each function returns a matplotlib figure for `canvas.to_svg`."""
