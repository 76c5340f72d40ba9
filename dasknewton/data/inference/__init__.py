"""Type inference, and the conversion of any container to raw rows."""
