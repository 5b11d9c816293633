"""What an engine and the daemons agree on. Import nothing here: the plugin loads `notices` on any Python."""
