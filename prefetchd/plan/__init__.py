"""A version and a selection in, byte ranges out."""
