"""The prefix cache knows which KV cache slot holds which token. Contexts that share a prefix share its slots."""

from collections.abc import Sequence

import numpy as np

SCRATCH = 0  # Padding writes to this slot. It also stands for the empty prefix.


class PrefixCache:
    """It is a trie with one slot per token. A released prefix stays findable until its room is needed."""

    def __init__(self, size: int) -> None:
        self._children: dict[tuple[int, int], int] = {}  # (parent slot, token) -> slot
        self._ref_counts = np.zeros(size, np.int32)
        self._ref_count_view = self._ref_counts.data  # It is the same memory. NumPy is slow at one item at a time.
        self._free = list(range(size - 1, SCRATCH, -1))
        self.queued = np.zeros(size, bool)  # A queued slot has been computed, or is certain to be.
        self.computed = np.zeros(size, bool)

    def hold_prefix(self, tokens: Sequence[int]) -> list[int]:
        """Returns the slots of the longest cached prefix, and holds them until they are released."""
        slots: list[int] = []
        slot = SCRATCH
        for token in tokens:
            slot = self._children.get((slot, token), SCRATCH)
            if slot == SCRATCH:
                break
            slots.append(slot)
        self._ref_counts[slots] += 1
        return slots

    def hold_child(self, parent: int, token: int) -> int:
        """Returns and holds the slot of `token` after the held slot `parent`."""
        slot = self._children.get((parent, token))
        if slot is None:
            if not self._free:
                self._evict()
            slot = self._children[parent, token] = self._free.pop()
        self._ref_count_view[slot] += 1
        return slot

    def release(self, slots: np.ndarray) -> None:
        self._ref_counts[slots] -= 1

    def _evict(self) -> None:
        # Whoever holds a slot holds its ancestors, so no held slot loses its parent.
        held = (self._ref_counts > 0).tolist()
        self._free = [slot for slot in self._children.values() if not held[slot]]
        self.queued[self._free] = self.computed[self._free] = False
        self._children = {edge: slot for edge, slot in self._children.items() if held[slot]}
