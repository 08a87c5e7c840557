"""Any number of labels for each row."""
