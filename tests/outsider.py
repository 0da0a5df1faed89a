"""Looks through what was shared as a stranger would: every name and every byte, in zips within zips too."""

import io
import zipfile


def members(name, content):
    """Yield the name and the bytes of a file, and of all that it holds. An .npz, a .pt and a .pt2 are zips too."""
    yield name, content
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for inner in archive.namelist():
                yield from members(f"{name}!{inner}", archive.read(inner))


def find(secrets, *places):
    """Return each secret that these files and folders hold, with where it is. A secret is bytes, a text or a path."""
    wanted = [secret if isinstance(secret, bytes) else str(secret).encode() for secret in secrets]
    files = [path for place in places for path in (place, *place.rglob("*")) if path.is_file()]
    assert files
    return [
        (secret[:60], name)
        for path in files
        for name, content in members(path.name, path.read_bytes())
        for secret in wanted
        if secret in content or secret in name.encode()
    ]
