"""One call of a module: its arguments, its backward pass, and what it returns and changes."""
