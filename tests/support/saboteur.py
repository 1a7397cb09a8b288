"""Kills a save at each of its lines, or cuts off its writes, and reports what then loads."""

import contextlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import paramreg as pr
from paramreg.formats.nets.saving import save_predictor
from tests.support.models import siamese

# The two models differ in structure and in values, so a mixed pair cannot pass.
MODELS = {"old": siamese(0), "new": siamese(1, norm=True)}
SAVES = {
    "nets": lambda path, m, ws: pr.save_nets(path, m, ws, outputs="loss"),
    "text": lambda path, m, ws: pr.save_nets(path, m, ws, outputs="loss", text=True),
    "predictor": lambda path, m, ws: save_predictor(path, m, ws, outputs="loss"),
    "c.safetensors": lambda path, m, ws: pr.save_checkpoint(path, ws),
    "c.npz": lambda path, m, ws: pr.save_checkpoint(path, ws),
    "c.minidb": lambda path, m, ws: pr.save_checkpoint(path, ws),
}
WRITERS = ("files.py", "_file.py", "minidb.py", "records.py")


def main(kind, folder):
    import resource

    path, workspaces = folder / kind, {k: pr.Workspace(m) for k, m in MODELS.items()}

    def save(which):
        SAVES[kind](path, MODELS[which], workspaces[which])

    def outcome():
        view = path if kind.startswith("c.") else pr.load_nets(path)[1]
        for which, ws in workspaces.items():
            with contextlib.suppress(pr.ParamregError):
                if not pr.visit.diff(ws, view):
                    return which
        return "neither"

    def save_new(on_line):
        def trace(frame, event, _):
            file = frame.f_code.co_filename
            if "paramreg" in file and file.endswith(WRITERS):
                on_line()
                return trace
            return None

        sys.settrace(trace)
        save("new")
        sys.settrace(None)

    save("old")
    lines = itertools.count()
    save_new(lambda: next(lines))
    total, size = next(lines), max(p.stat().st_size for p in folder.rglob("*") if p.is_file())

    full = []
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in range(0, size, size // 25):
        save("old")
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        with contextlib.suppress(pr.ParamregError):
            save("new")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        full.append(outcome())
    litter = [p.name for p in folder.rglob(".*")]

    kills = []
    # Every one of the last lines, where the renames are, and some of the others.
    moments = [*range(0, total - 80, max(1, (total - 80) // 40)), *range(max(0, total - 80), total)]
    for moment in itertools.islice(itertools.cycle(moments), max(100, len(moments))):
        save("old")
        if not os.fork():
            count = itertools.count()
            save_new(
                lambda c=count, m=moment: next(c) == m and os.kill(os.getpid(), signal.SIGKILL)
            )
            os._exit(0)
        if os.WIFSIGNALED(os.wait()[1]):
            kills.append(outcome())
    print(json.dumps({"kills": kills, "full disks": full, "litter": litter}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
