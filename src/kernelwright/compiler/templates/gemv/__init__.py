"""A few rows times a matrix whose weights are read once, where they lie."""
