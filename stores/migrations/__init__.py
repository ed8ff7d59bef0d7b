"""All that knows an older format."""
