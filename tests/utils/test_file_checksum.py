import numpy as np
import pytest

from irl_core.utils.file_checksum import append_checksum, has_valid_checksum


@pytest.mark.parametrize("byte_count", [0, 9, 1 << 18, 600_001])
def test_any_change_invalidates_a_checksum(tmp_path, byte_count):
    rng = np.random.default_rng(0)
    path = tmp_path / "file"
    assert not has_valid_checksum(path)
    path.write_bytes(rng.bytes(byte_count))
    assert not has_valid_checksum(path)
    append_checksum(path)
    assert has_valid_checksum(path)

    content = path.read_bytes()
    changed_contents = [content[:-1], content + b"\0", bytes(len(content))]
    if byte_count:
        changed_contents.append(content[4:8] + content[:4] + content[8:])
    for index in rng.integers(len(content), size=10):
        flipped = bytearray(content)
        flipped[index] ^= 1 << rng.integers(8)
        changed_contents.append(flipped)
    for changed_content in changed_contents:
        path.write_bytes(changed_content)
        assert not has_valid_checksum(path)
