"""The two papers' tables and figures, as lists of ordinary runs and the published values."""
