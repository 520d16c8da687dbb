"""The one command for a machine with a GPU: the tests, then the time of each workload."""
