"""What any process can ask of the store."""
