"""A stored posterior on new inputs: reading them as training did, and tabulating the results."""
