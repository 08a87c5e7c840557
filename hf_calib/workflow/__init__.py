"""The steps that the recipes share."""
