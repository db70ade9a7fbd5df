"""Finding the posterior's bulk, and tuning steps and scales there."""
