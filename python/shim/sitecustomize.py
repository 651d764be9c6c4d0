"""Loads the shim into every Python process of a pod. The agent puts this folder on PYTHONPATH.

Any interpreter in the image may load this file, so it keeps to the syntax of all of them.
"""

import sys

if sys.hexversion >= 0x03090000:
    import flexor_shim

    flexor_shim.enter()
