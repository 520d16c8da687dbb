"""The command `torch-accy`. `TORCH_LOGS` imports every package, so this one holds no code."""
