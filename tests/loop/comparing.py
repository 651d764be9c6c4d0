"""Compares what the ranks of `cases.py` report."""


def distance(one, other):
    return (one["weights"] - other["weights"]).abs().max().item()


def global_batches(ranks):
    return [
        [sample for share in step for sample in share] for step in zip(*(it["samples"] for it in ranks), strict=True)
    ]
