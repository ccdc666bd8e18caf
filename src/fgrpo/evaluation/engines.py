"""Keep a loaded model, or a vLLM server, from one evaluation to the next."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

Engine = TypeVar("Engine")


class Engines:
    """Holds one engine at a time. The evaluations that share it may differ in temperature and problems."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._model, self._length = "", 0
        self._engine: Any = None

    def get(self, model: str, length: int, start: Callable[[], AbstractContextManager[Engine]]) -> Engine:
        """Return an engine for the model that takes `length` tokens, starting one if necessary."""
        if model != self._model or length > self._length:
            self.close()
            self._engine = self._stack.enter_context(start())
            self._model, self._length = model, length
        return self._engine

    def close(self) -> None:
        held, self._engine, self._model = self._engine is not None, None, ""
        self._stack.close()
        if held:
            gc.collect()  # a policy refers to itself, and its memory is needed for the next one
