"""kvpool against the hardware and its peers. Run `make bench`; docs/performance.md has the method."""
