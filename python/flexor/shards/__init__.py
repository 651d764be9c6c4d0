"""Dynamic data sharding: workers pull ranges of a data set from one queue. It needs only the standard library.

`flexor.shards.torch` and `flexor.shards.tensorflow` adapt it, and each imports only its own framework.
"""

from ._connection import PoisonedShardError, ShardError
from ._shards import Progress, Shard, Shards

__all__ = ["PoisonedShardError", "Progress", "Shard", "ShardError", "Shards"]
