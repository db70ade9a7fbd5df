"""One run's HTML page."""
