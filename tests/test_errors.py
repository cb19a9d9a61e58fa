import functools
import signal

import pytest

from attn_dispatch.errors import reraise_interruption


class Deadline(Exception):
    pass


def plain(number, frame):
    raise Deadline


def forgetful(*arguments):
    del arguments
    raise Deadline


def once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Deadline


class Watchdog:
    def __call__(self, number, frame):
        del number, frame
        raise Deadline


def interrupted():
    signal.raise_signal(signal.SIGUSR1)


def wrapped():
    try:
        interrupted()
    except Exception as error:
        raise RuntimeError("did not compile") from error


def faulty():
    raise Deadline


def survives(work):
    try:
        work()
    except Exception as error:
        reraise_interruption(error)
    return True


@pytest.fixture(autouse=True)
def handler_restored():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("work", [interrupted, wrapped])
@pytest.mark.parametrize(
    "handler", [plain, forgetful, once, Watchdog(), functools.partial(forgetful, 1)]
)
def test_what_a_signal_handler_raises_gets_through(handler, work):
    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(Deadline):
        survives(work)


def test_other_errors_do_not_even_while_the_caller_handles_an_interruption():
    signal.signal(signal.SIGUSR1, plain)
    assert survives(faulty)
    with pytest.raises(KeyError):
        try:
            interrupted()
        except Deadline:
            assert survives(faulty)
            raise KeyError from None
