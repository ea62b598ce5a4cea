"""Back ends of the scan, of recurrent layers and of Adam's step. Each takes contiguous tensors."""
