"""Name the weights that an engine has loaded."""
