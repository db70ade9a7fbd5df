"""Code that the user wrote: importing it, explaining its failures, and using its distributions."""
