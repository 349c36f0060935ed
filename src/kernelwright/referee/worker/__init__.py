"""What runs in the process of a candidate or a baseline. The judge trusts none of it."""
