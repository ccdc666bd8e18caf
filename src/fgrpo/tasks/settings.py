from fgrpo.settings import Settings


class ColumnSettings(Settings):
    """Columns"""

    prompt_column: str | None = None
    """The column with the problem, as text or chat messages. A dot reaches into nested fields."""
    answer_column: str | None = None
    """The column with the gold answer."""
    id_column: str | None = None
    """The column that identifies a problem."""
