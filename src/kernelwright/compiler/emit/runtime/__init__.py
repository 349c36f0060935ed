"""Helpers that are copied into generated files. The package reads these files and never imports them."""
