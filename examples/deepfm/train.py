"""Trains DeepFM on parameter servers. Every pod runs this, and `TF_CONFIG` says as what."""

import argparse
import json
import os
import signal
import threading
import time
from pathlib import Path

import criteo
import flexor
import numpy as np
import tensorflow as tf
from flexor.shards.tensorflow import dispatch
from model import Adagrad, DeepFM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--checkpoints", default=os.environ.get("FLEXOR_CHECKPOINT_PATH", "checkpoints"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--shard-size", type=int, default=4096)
    parser.add_argument("--save-seconds", type=float, default=10)
    parser.add_argument("--skip-poisoned", action="store_true", help="train without a shard that keeps failing")
    parser.add_argument("--audit", action="store_true", help="count in the model how often each record is trained on")
    options = parser.parse_args()
    if "TF_CONFIG" not in os.environ:
        parser.error("there is no TF_CONFIG: start this with `flexor local job.yaml`, or apply that manifest")

    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if cluster.task_type == "chief":
        direct(cluster, options)
    elif cluster.task_type == "evaluator":
        evaluate_each_checkpoint(options)
    else:
        tf.distribute.Server(cluster.cluster_spec(), cluster.task_type, cluster.task_id, protocol="grpc").join()


def direct(cluster: tf.distribute.cluster_resolver.ClusterResolver, options: argparse.Namespace) -> None:
    data = criteo.File(options.train)
    test = criteo.File(options.test)
    shards = flexor.Shards(
        data.lines, options.shard_size, epochs=options.epochs, shuffle=True, skip_poisoned=options.skip_poisoned
    )
    strategy = tf.distribute.ParameterServerStrategy(cluster)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model = DeepFM()
        optimizer = Adagrad(model)
        position = tf.Variable("", trainable=False)
        uses = tf.Variable(tf.zeros(data.lines if options.audit else 0, tf.int32), trainable=False)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, position=position, uses=uses)
    manager = tf.train.CheckpointManager(checkpoint, options.checkpoints, max_to_keep=3)
    if manager.restore_or_initialize():
        shards.load_state_dict(json.loads(position.numpy()))
        print(f"resumed from {manager.latest_checkpoint}")

    def save() -> None:
        position.assign(json.dumps(shards.state_dict()))  # First, so that the variables hold all that it calls done.
        manager.save()

    def train(*place: tf.Tensor) -> tf.Tensor:
        indices, labels, numbers, categories = data.read(*place)
        loss = tf.constant(0.0)
        for start in tf.range(0, tf.size(labels), options.batch):
            batch = slice(start, start + options.batch)
            with tf.GradientTape() as tape:
                logits = model(numbers[batch], categories[batch])
                loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels[batch], logits))
            optimizer.apply(model, tape.gradient(loss, model.trainable_variables))
            if options.audit:
                tf.raw_ops.ResourceScatterAdd(resource=uses.handle, indices=indices[batch], updates=1)
        return loss

    # A resize restarts the chief, and gives it its pod's grace period to save in.
    is_stopping = threading.Event()
    saved = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: is_stopping.set())
    for shard, loss in dispatch(coordinator, shards, train, lambda it: data.locate(it.start, it.stop), is_stopping):
        if time.monotonic() > saved + options.save_seconds:
            save()
            saved = time.monotonic()
            print(f"epoch {shard.epoch}: loss {loss:.4f}, saved as {manager.latest_checkpoint}")
    save()
    if is_stopping.is_set():
        return

    result = {"auc": auc(model, test)}
    if options.audit:
        counts = uses.numpy()
        result |= {"skipped": int((counts < options.epochs).sum()), "repeated": int((counts > options.epochs).sum())}
    print(json.dumps(result))


def evaluate_each_checkpoint(options: argparse.Namespace) -> None:
    model = DeepFM()
    test = criteo.File(options.test)
    for path in tf.train.checkpoints_iterator(options.checkpoints):
        try:
            tf.train.Checkpoint(model=model).restore(path).expect_partial()
        except tf.errors.NotFoundError:  # Newer ones have displaced it.
            continue
        print(f"{path}: AUC {auc(model, test):.4f}")


def auc(model: DeepFM, data: criteo.File) -> float:
    """The chance that a click is scored above a record that is none."""
    labels = []
    scores = []
    for start in range(0, data.lines, 16_384):
        place = tf.unstack(tf.constant(data.locate(start, min(start + 16_384, data.lines)), tf.int64))
        _, label, numbers, categories = data.read(*place)
        labels.append(label.numpy() == 1)
        scores.append(model(numbers, categories).numpy())
    clicks = np.concatenate(labels)
    scores = np.concatenate(scores)
    others = np.sort(scores[~clicks])
    below = sum(np.searchsorted(others, scores[clicks], side) for side in ("left", "right")) / 2
    return float(np.mean(below) / len(others))


if __name__ == "__main__":
    main()
