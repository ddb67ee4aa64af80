"""CPUs, and the processes and threads that run on them."""
