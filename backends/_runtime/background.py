"""Work whose first part its caller waits for, and whose rest runs beside it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Value = TypeVar("_Value")


def begin(work: Callable[[Callable[[], None]], _Value]) -> Future[_Value]:
    """Returns once `work` has called its argument, or has ended."""
    may_return, thread = threading.Event(), ThreadPoolExecutor(1)
    try:
        future = thread.submit(work, may_return.set)
    except RuntimeError:  # Python starts none once the main thread has returned
        future = Future()
        future.set_result(work(may_return.set))
    thread.shutdown(wait=False)
    future.add_done_callback(lambda _: may_return.set())
    may_return.wait()
    return future
