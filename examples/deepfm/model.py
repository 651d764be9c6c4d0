"""DeepFM (Guo et al., 2017): a factorisation machine and a perceptron on the same embeddings."""

import itertools

import tensorflow as tf
from criteo import CATEGORIES, NUMBERS

BUCKETS = 1 << 17
FACTORS = 8
HIDDEN = (64, 32)
#: The table's parts, which the strategy spreads over the servers. They are the same for any number of those.
PARTS = 4
LEARNING_RATE = 0.05


class DeepFM(tf.Module):
    def __init__(self) -> None:
        seeds = ([0, number] for number in itertools.count())

        def normal(deviation: float, *shape: int) -> tf.Variable:
            return tf.Variable(tf.random.stateless_normal(shape, next(seeds), stddev=deviation))

        # A row is a category's own weight, and its factors.
        self.table = [normal(0.02, BUCKETS // PARTS, 1 + FACTORS) for _ in range(PARTS)]
        widths = [NUMBERS + CATEGORIES * FACTORS, *HIDDEN, 1]
        self.kernels = [normal(inputs**-0.5, inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
        self.biases = [normal(0.0, outputs) for outputs in widths[1:]]

    def __call__(self, numbers: tf.Tensor, categories: tf.Tensor) -> tf.Tensor:
        """The logit of a click."""
        named = tf.strings.join(
            [tf.broadcast_to(tf.as_string(tf.range(CATEGORIES)), tf.shape(categories)), categories], ":"
        )
        rows = tf.nn.embedding_lookup(list(self.table), tf.strings.to_hash_bucket_fast(named, BUCKETS))
        weights = rows[..., 0]
        factors = rows[..., 1:]
        pairs = tf.reduce_sum(tf.reduce_sum(factors, 1) ** 2 - tf.reduce_sum(factors**2, 1), 1) / 2
        deep = tf.concat([tf.math.log1p(tf.nn.relu(numbers)), tf.reshape(factors, [-1, CATEGORIES * FACTORS])], 1)
        for layer, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
            deep = (tf.nn.relu(deep) if layer else deep) @ kernel + bias
        return tf.reduce_sum(weights, 1) + pairs + deep[:, 0]


class Adagrad(tf.Module):
    """Each update runs on the server that holds the variable, and touches only the rows that were used."""

    def __init__(self, model: tf.Module) -> None:
        self.sums = []
        for variable in model.trainable_variables:
            with tf.distribute.get_strategy().extended.colocate_vars_with(variable):
                self.sums.append(tf.Variable(tf.fill(variable.shape, 1e-3), trainable=False))

    def apply(self, model: tf.Module, gradients: list[tf.Tensor | tf.IndexedSlices]) -> None:
        for variable, total, gradient in zip(model.trainable_variables, self.sums, gradients, strict=True):
            state = {"var": variable.handle, "accum": total.handle, "lr": LEARNING_RATE}
            if isinstance(gradient, tf.IndexedSlices):
                rows, places = tf.unique(gradient.indices)
                summed = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
                tf.raw_ops.ResourceSparseApplyAdagrad(**state, grad=summed, indices=rows)
            else:
                tf.raw_ops.ResourceApplyAdagrad(**state, grad=gradient)
