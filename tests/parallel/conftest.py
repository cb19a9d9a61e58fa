import pytest

from tests.parallel.world import World


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    """Worlds by size. Each starts when it is first used."""
    folder = tmp_path_factory.mktemp("worlds")
    known = {size: World(size, folder) for size in (1, 2, 3, 4)}
    yield known
    for world in known.values():
        world.stop()


@pytest.fixture(params=[2, 3, 4], ids="{}ranks".format)
def world(request, worlds):
    return worlds[request.param]
