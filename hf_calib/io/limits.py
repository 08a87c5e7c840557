"""The largest inputs that are read. `docs/data.md` has them as a table."""

MOST_PIXELS = 120_000_000
