"""A host's own tables, as sources of rows that expire."""
