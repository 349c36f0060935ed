"""One folder for each family of kernels. Each registers itself when its `template.py` is imported."""
