"""Routes to a gradient or to whole steps. They change the speed, and never the result."""
