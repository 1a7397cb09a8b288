"""Runs functions in a peer's interpreter. Kept compatible with Python 3.9 and numpy 1.22."""

import io
import os
import pickle
import sys
import traceback

import numpy as np


class _Pickler(pickle.Pickler):
    """numpy's own pickles do not cross from version 2 to version 1, so arrays go as lists."""

    def persistent_id(self, value):
        if not isinstance(value, (np.ndarray, np.generic)):
            return None
        data = value.ravel().tolist() if value.dtype == object else value.tobytes()
        return value.dtype.str, value.shape, data


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved):
        dtype, shape, data = saved
        flat = np.array(data, object) if isinstance(data, list) else np.frombuffer(data, dtype)
        return flat.reshape(shape).copy()


def send(stream, value):
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(value)
    pickle.dump(buffer.getvalue(), stream, protocol=4)
    stream.flush()


def receive(stream):
    return _Unpickler(io.BytesIO(pickle.load(stream))).load()


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        source, name, args, kwargs = receive(sys.stdin.buffer)
        try:
            scope = {"np": np}
            exec(source, scope)
            send(replies, (True, scope[name](*args, **kwargs)))
        except BaseException:
            send(replies, (False, traceback.format_exc().split("frame #0")[0]))


if __name__ == "__main__":
    serve()
