"""The Zarr store, and the spill buffer that holds rows during a conversion."""
