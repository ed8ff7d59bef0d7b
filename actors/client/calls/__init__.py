"""A bound call of a function task: its options, its result, and where it is found."""
