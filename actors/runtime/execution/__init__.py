"""Where handlers run, and what is around them."""
