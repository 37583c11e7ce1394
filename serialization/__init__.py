"""Plain data types and the files that hold them. Internal: nothing here is public."""
