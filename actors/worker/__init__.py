"""The actor that runs a handler on a queue's batches."""
