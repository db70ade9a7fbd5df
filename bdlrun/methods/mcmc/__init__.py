"""Samplers that use the exact log-posterior, and Gibbs, which may also take batches."""
