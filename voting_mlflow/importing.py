"""Fast imports of large libraries, for processes that this package owns."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable garbage collection inside the context, and freeze all objects on exit.

    A quarter of an import's time is otherwise spent scanning objects that are never freed.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_without_gc(*module_names: str) -> None:
    """Import `module_names` with garbage collection paused."""
    with pause_garbage_collection():
        for module_name in module_names:
            import_module(module_name)
