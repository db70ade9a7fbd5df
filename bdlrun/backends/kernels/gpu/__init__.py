"""The Gibbs sweep in Triton."""
