"""All that the SQLite and PostgreSQL stores share. See `transaction.py` for its SQL."""
