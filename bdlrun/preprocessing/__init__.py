"""What is fitted to the training rows, so that every later row is prepared in the same way."""
