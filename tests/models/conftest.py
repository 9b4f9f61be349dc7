import pytest

from tests.support.drawing import draw_map


@pytest.fixture(scope="module")
def grid_map():
    picture = """
        a---b---c---d
        |   |   |   |
        e---f---g---h
        |   |   |   |
        i---j---k---l
    """
    ways = ["abcd", "ef", "fg", "gh", "ijkl", "aei", "bfj", "cg", "gk", "dhl"]
    return draw_map(picture, ways, [("no_right_turn", "ef", ["fg"], "gk")])
