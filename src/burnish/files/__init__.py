"""What data and logs share: opening a file, the header of a table, and the names of splits."""
