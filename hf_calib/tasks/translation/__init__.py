"""Translations and summaries."""
