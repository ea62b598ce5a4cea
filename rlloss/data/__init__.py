"""What makes batches: model rollouts, imagination, mixed buffers, reward transforms and log readers."""
