"""A task that a tiny model learns in a dozen steps of TRL or verl: begin with a digit."""

import tiny
import torch

from fgrpo.model.loading import load_policy
from fgrpo.model.settings import RuntimeSettings

DIGITS = [tiny.VOCABULARY.index(digit) for digit in "0123456789"]
REWARDS = """
def digit(completion):
    return completion[:1].isdigit()

def letters(completion):
    return sum(map(str.isalpha, completion[1:]))
"""


def prepare(folder):
    """Write the model `base` and rewards.py."""
    (folder / "rewards.py").write_text(REWARDS)
    return tiny.save(folder / "base", tiny.model(initializer_range=0.05))


def first_shown(tokens):
    """The hosts decode without special tokens, so a reward does not see a leading BOS."""
    return next((token for token in tokens if token != tiny.BOS), tiny.EOS)


def loaded(folder):
    return load_policy(RuntimeSettings(device="cpu"), str(folder)).model


def success_rate(folder):
    """The exact rate, on a prompt that is in no data."""
    logits = loaded(folder)(torch.tensor([tiny.tokenizer().encode("7+8=")])).logits[0, -1].detach()
    return float(logits.softmax(-1)[DIGITS].sum())


def check_learned(base, trained, gain=0.15):
    before, after = success_rate(base), success_rate(trained)
    print(f"success rate: {before:.3f} to {after:.3f}")
    assert after > before + gain
