"""Questions with choices, answered by a language model."""
