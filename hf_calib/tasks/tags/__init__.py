"""A tag for each word, as for named entities."""
