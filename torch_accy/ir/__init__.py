"""The accy graph: SSA over whole tensors, with nothing implicit."""
