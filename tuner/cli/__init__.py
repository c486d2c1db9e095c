"""The command line. Exit status: 0 done, 1 something was skipped or found wrong, 2 bad input, 130 Ctrl-C."""
