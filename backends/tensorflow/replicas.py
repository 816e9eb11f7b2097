"""Which replica of a distribution strategy is running."""

from __future__ import annotations

import tensorflow as tf


def replica() -> int | None:
    """The number of this replica among several; `None` outside `strategy.run`, or on a TPU."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync < 2:
        return None
    number = tf.get_static_value(context.replica_id_in_sync_group)
    return None if number is None else int(number)
