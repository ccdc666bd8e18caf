from pydantic import field_validator

from fgrpo.config import Settings
from fgrpo.data.text import known_encoding


class ColumnSettings(Settings):
    """Columns"""

    prompt_column: str | None = None
    """The column with the problem, as text or chat messages. A dot reaches into nested fields."""
    answer_column: str | None = None
    """The column with the gold answer."""
    id_column: str | None = None
    """The column that identifies a problem."""
    encoding: str | None = None
    """The code page, such as cp1252, of any data file that is not UTF-8, UTF-16 or UTF-32."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        return name if name is None else known_encoding(name)
