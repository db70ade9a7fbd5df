"""A user's own table: from a file as people save it to encoded rows, and back for new rows."""
