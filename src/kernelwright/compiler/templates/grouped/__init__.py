"""Matmuls and attention in which each batch looks its operand up in a table: experts, and windows on packed keys."""
