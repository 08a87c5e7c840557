"""Writing to disk so that nothing is lost: whole files, and a run's folder."""
