"""Write the word problems of recipes/studies/language-model.yaml.

    python benchmarks/word_problems.py

Each pair of numbers occurs once, in either order, so a held-out problem repeats no trained one.
"""

import json
import random
from itertools import product
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "recipes/studies"

THINGS = ["pens", "eggs", "books", "cards", "coins", "apples", "stamps", "nails"]
PRODUCTS = [
    "Each box holds {a} {things}. How many are in {b} boxes?",
    "A shop sells {a} {things} a day. How many in {b} days?",
    "There are {b} rows of {a} {things}. How many in all?",
    "If {b} friends have {a} {things} each, how many is that?",
]
SUMS = [
    "A box holds {a} {things}. We add {b} more. How many now?",
    "A shop sells {a} {things}, and then {b}. How many in all?",
]
DIFFERENCES = [
    "A box holds {a} {things}. We take {b}. How many are left?",
    "A shop has {a} {things} and sells {b}. How many remain?",
]


def pick(rng, items):
    return items[int(rng.random() * len(items))]  # only `random()` is the same in every Python version


def row(rng, templates, a, b, answer):
    question = pick(rng, templates).format(a=a, b=b, things=pick(rng, THINGS))
    return {"question": question, "answer": str(answer)}


def products():
    rng = random.Random(0)
    return [row(rng, PRODUCTS, a, b, a * b) for a, b in product(range(2, 100), range(2, 10)) if a >= b]


def sums():
    rng = random.Random(1)
    pairs = sorted(((a, b) for a in range(11, 100) for b in range(2, a)), key=lambda _: rng.random())[:300]
    return [
        row(rng, SUMS, a, b, a + b) if index % 2 else row(rng, DIFFERENCES, a, b, a - b)
        for index, (a, b) in enumerate(pairs)
    ]


if __name__ == "__main__":
    for name, rows in [("products", products()), ("sums", sums())]:
        (FOLDER / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
