"""A reader for each file format. `reader` chooses among them."""
