"""What is wrong, for `health()` and `problems()` alike."""
