"""What the recipes share: flags, the frame of a run, progress, and a classifier's start and diagnostics."""
