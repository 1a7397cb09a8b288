"""Keys of random streams."""

import hashlib

#: Saved init nets depend on the keys and on the numbers drawn from them. Any change needs a new
#: version, beside this one.
STREAM_VERSION = 1
#: The argument that ties a fill to a stream: (version, key).
STREAM_ARGUMENT = "paramreg_stream"


def stream_key(*parts: int | str) -> int:
    """63 bits that depend on `parts` alone, in every process and on every machine."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def caffe2_seed(key: int) -> int:
    """The `random_seed` that goes with a stream, so that Caffe2 too initializes repeatably."""
    return key & 0x7FFFFFFF
