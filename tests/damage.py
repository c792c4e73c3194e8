"""What disks, power cuts and interrupted copies do to files."""


def change_bytes(path, at=0.5, count=8):
    content = bytearray(path.read_bytes())
    start = int(at * max(0, len(content) - count))
    content[start : start + count] = bytes(byte ^ 1 for byte in content[start : start + count])
    path.write_bytes(content)


def zero(path, count=4096):
    content = bytearray(path.read_bytes())
    start = len(content) // 2
    content[start : start + count] = bytes(len(content[start : start + count]))
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def empty(path):
    path.write_bytes(b"")


def remove(path):
    path.unlink()


KINDS = (change_bytes, zero, cut, empty, remove)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
