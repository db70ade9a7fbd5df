"""A user's module as a function of one flat vector: taking it in, checking it and running it."""
