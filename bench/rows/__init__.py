"""The measurements. Each `measure` function takes a `Scale`, sets up what it needs, and yields rows of the table."""
