from pydantic import Field

from fgrpo.settings import Settings


class SamplingSettings(Settings):
    """Sampling"""

    max_new_tokens: int | None = Field(None, ge=1)
    """The longest completion, stop token included; unless set, 512, or a maze's longest path."""
    temperature: float = Field(1.0, gt=0)
    """Applied in sampling and in the loss alike. The model's own top-k, top-p and penalties never are."""
    sampling_batch_size: int = Field(64, ge=1)
    """Completions decoded together. It sets memory use and leaves the samples as they are."""
