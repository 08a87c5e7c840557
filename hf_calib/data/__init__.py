"""Reading files, and turning rows into batches."""
