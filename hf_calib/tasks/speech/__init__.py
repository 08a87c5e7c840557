"""Transcripts of recordings."""
