"""Function tasks: how they are defined, enqueued and followed."""
