"""The CPU back end: vectors, the register tile, threads and the time loop."""
