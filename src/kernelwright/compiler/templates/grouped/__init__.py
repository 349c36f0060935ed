"""Matmuls in which each batch looks its operand up in a table, as tiles of tokens look up their experts."""
