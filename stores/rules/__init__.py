"""Pure decisions, with no thread, I/O or clock. The stores carry them out."""
