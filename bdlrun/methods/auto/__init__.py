"""The method that picks another, and decides how long it runs."""
