"""The kernel IR: what one block does, as SSA over tiles with nested regions."""
