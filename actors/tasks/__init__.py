"""The concern that runs function tasks."""
