import pytest

from tests.support.drawing import draw_map
from tests.support.driving import BLOCKS_PICTURE, BLOCKS_WAYS


@pytest.fixture(scope="package")
def blocks_map():
    return draw_map(BLOCKS_PICTURE, BLOCKS_WAYS)


@pytest.fixture(scope="package")
def fork_map():
    """Two roads of equal length from b to e, 100 m apart."""
    picture = """
               c-------d
        a----b           e----z
               f-------g
    """
    return draw_map(picture, ["ab", "bcde", "bfge", "ez"])
