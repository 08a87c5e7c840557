"""A run's folder, and all that is done with it: fitting, finishing, loading, exporting and pushing."""
