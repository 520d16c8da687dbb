"""Graph to plan: what is stored, what shares a kernel, and how each kernel's blocks work."""
