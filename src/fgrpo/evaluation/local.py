"""Load the model that an evaluation names into this process."""

from collections.abc import Iterator
from contextlib import contextmanager

from fgrpo.evaluation.settings import EvalSettings
from fgrpo.model.borrowing import borrowed
from fgrpo.model.capabilities import detect_capabilities
from fgrpo.model.loading import ModelFiles, load_policy
from fgrpo.model.policy import Policy
from fgrpo.model.settings import RuntimeSettings


@contextmanager
def open_policy(settings: EvalSettings, files: ModelFiles, longest: int) -> Iterator[Policy]:
    with borrowed(settings.model):
        policy = load_policy(settings.section(RuntimeSettings), files)
        detect_capabilities(policy, longest, settings.share_prefix)
        yield policy
