"""An actor's life, and the tree that it is in."""
