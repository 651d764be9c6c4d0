# For --preset=gpu. Flexor's kernels take 16-bit types: in fp32 the model would run as plain PyTorch.
version: 1
mesh: {data: auto}
sharding: zero1
precision: bf16
