"""Writing files safely, and arrays that are too large for memory."""
