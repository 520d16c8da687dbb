"""The option `check`: each kernel's results are held to the reference evaluator's as it runs."""
