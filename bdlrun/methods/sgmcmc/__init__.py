"""Samplers that follow gradients of minibatches, and neither accept nor reject."""
