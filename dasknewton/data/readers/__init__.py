"""Input files: their discovery, and one reader for each format."""
