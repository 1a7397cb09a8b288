"""The two towers on several ranks, with their table split by rows.

    mpiexec -n 2 python examples/distributed.py --checkpoint towers.safetensors

Stop it at any time, and start it again with any number of ranks, or without mpiexec.
"""

from pathlib import Path

import numpy as np
from common import command_line, read_text
from two_towers import build, encode, pairs

import paramreg as pr
from paramreg import distributed, init, optim


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__, steps=2000)
    parser.add_argument("--text", type=Path, help="a text file (Python's language reference)")
    parser.add_argument("--checkpoint", type=Path, help="where to save, and to resume from")
    args = parser.parse_args(argv)
    rank, size = distributed.rank(), distributed.size()

    vocabulary, ids = encode(read_text(args.text))
    model, loss = build(len(vocabulary))
    model.create_param("steps_done", (), init.Constant(0), "COMPUTED", dtype="int64")
    rows = distributed.shard(model, "table_w")
    print(f"Rank {rank} of {size} holds the rows {rows.start} to {rows.stop - 1}.\n", end="")

    optimizer = distributed.DataParallel(optim.Adagrad(0.1, row_wise=True), weigh_by="is_real")
    train_net = optimizer.minimize(model, loss)
    ws = pr.Workspace(model)
    if args.checkpoint and args.checkpoint.exists():
        pr.load_checkpoint(args.checkpoint, ws)

    for step in range(int(ws["steps_done"]) + 1, args.steps + 1):
        batch = pairs(ids, 512, np.random.default_rng(step))  # The same on every rank.
        result = ws.run(train_net, {name: x[rank::size] for name, x in batch.items()}, [loss])
        if step % 200 == 0 or step == args.steps:
            if rank == 0:
                print(f"step {step}: loss {result[loss]:.4f} on rank 0")
            if args.checkpoint:
                ws["steps_done"] = step
                pr.save_checkpoint(args.checkpoint, ws)


if __name__ == "__main__":
    main()
