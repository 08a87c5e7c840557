"""What is particular to classifiers and images."""
