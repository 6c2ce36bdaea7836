"""Load a table that is being written to, while the loader, the servers and the network fail. See docs/testing.md."""
