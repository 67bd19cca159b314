"""One file or series to pixels and geometry, with a module for each format."""
