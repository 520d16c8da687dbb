"""The one command for a machine with a GPU: the kernel tests, then the time of each workload."""
