"""What a Checkpointer remembers of the state from one plan to the next."""

from dataclasses import dataclass, field

from .infinities import Infinities
from .ownership import Ownership
from .replicas import LoadedValues
from .trainable import Changes


@dataclass
class Latest:
    """What is known of the latest snapshots."""

    #: The stamp of the last one that is known to be whole, or 0.
    whole: int = 0
    #: The keys in which the ranks differed at the last save.
    differing: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    latest: Latest = field(default_factory=Latest)
    changes: Changes = field(default_factory=Changes)
    infinities: Infinities = field(default_factory=Infinities)
    loaded_values: LoadedValues = field(default_factory=LoadedValues)
    ownership: Ownership = field(default_factory=Ownership)
