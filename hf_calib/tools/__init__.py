"""Studies, the audit of a dataset, and robustness."""
