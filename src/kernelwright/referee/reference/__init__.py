"""The reference's answer to a case, and how far another answer may be from it."""
