"""Training by Adam on minibatches, for the ensembles and for other methods' starts."""
