"""Random programs that hold eager, the evaluator and the kernels to one another."""
