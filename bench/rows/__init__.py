"""One module for each group of rows. Each has `measure(scale)`, which yields its rows."""
