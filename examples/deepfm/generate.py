"""Writes made-up clicks in Criteo's format. The label follows some numbers, categories and pairs of categories."""

import argparse
from pathlib import Path

import numpy as np

NUMBERS = 13
CATEGORIES = 26
VALUES = 200
FACTORS = 4
#: The fields whose pairs count.
PAIRED = 6
MISSING = 0.05


def write(path: Path, records: int, seed: int) -> None:
    """All seeds draw from one population, so a file of one seed tests a model of another."""
    population = np.random.default_rng(0)
    draw = np.random.default_rng([1, seed])
    names = np.char.mod("%08x", population.integers(1 << 32, size=(CATEGORIES, VALUES)))
    effects = population.normal(0, 0.25, (CATEGORIES, VALUES))
    slopes = population.normal(0, 0.15, NUMBERS)
    factors = population.normal(0, 0.35, (PAIRED, VALUES, FACTORS))
    with path.open("w") as file:
        for start in range(0, records, 10_000):
            count = min(10_000, records - start)
            numbers = draw.lognormal(1, 1, (count, NUMBERS)).astype(int)
            values = (VALUES * draw.random((count, CATEGORIES)) ** 3).astype(int)
            vectors = factors[np.arange(PAIRED), values[:, :PAIRED]]
            pairs = ((vectors.sum(1) ** 2).sum(1) - (vectors**2).sum((1, 2))) / 2
            logits = effects[np.arange(CATEGORIES), values].sum(1) + pairs + (np.log1p(numbers) - 1.2) @ slopes - 1
            labels = (draw.logistic(size=count) < logits).astype(int).astype(str)
            fields = np.hstack([numbers.astype(str), names[np.arange(CATEGORIES), values]])
            fields[draw.random(fields.shape) < MISSING] = ""
            file.writelines("\t".join(row) + "\n" for row in np.column_stack([labels, fields]).tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--records", type=int, default=400_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write(arguments.path, arguments.records, arguments.seed)
