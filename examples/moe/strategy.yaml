# For --preset=cpu: every worker has the model, and its own part of the optimizer's state.
version: 1
mesh: {data: auto}
sharding: zero1
