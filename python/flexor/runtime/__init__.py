"""What Loop and the integrations share. `session.py` is the place to start.

This file imports nothing, because `flexor.shards` uses `executable.py` in images that have no PyTorch.
"""
