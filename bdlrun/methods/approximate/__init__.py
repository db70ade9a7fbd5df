"""Methods that fit a Gaussian to each of some modes, and draw from the mixture."""
