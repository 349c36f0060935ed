"""The search in which a language model or a coding agent writes the candidates."""
