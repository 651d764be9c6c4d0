"""What `auto_accelerate` and the training loops both need to know of a distributed model."""
