"""The commands, as the library and the command line both call them."""
