"""What is said to people: notes and warnings, shared phrases, and escaping a user's text."""
