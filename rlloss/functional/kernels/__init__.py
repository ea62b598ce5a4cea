"""Back ends of the scan. Each takes contiguous ``[rows, time, columns]`` tensors and is imported on first use."""
