"""What a Checkpointer remembers of the state from one plan to the next."""

from dataclasses import dataclass, field

from .infinities import Infinities
from .ownership import Ownership
from .replicas import LoadedValues
from .trainable import Changes


@dataclass(frozen=True)
class History:
    changes: Changes = field(default_factory=Changes)
    infinities: Infinities = field(default_factory=Infinities)
    loaded_values: LoadedValues = field(default_factory=LoadedValues)
    ownership: Ownership = field(default_factory=Ownership)
