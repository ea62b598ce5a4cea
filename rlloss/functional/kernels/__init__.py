"""Back ends of the scan and of recurrent layers. Each takes contiguous tensors."""
