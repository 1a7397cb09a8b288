"""Training on several MPI ranks: `mpiexec -n N python train.py`.

Without a launcher, the same script runs as one rank and needs no MPI.
"""

from paramreg.distributed.optimizer import DataParallel
from paramreg.distributed.sharding import shard
from paramreg.mpi import rank, size

__all__ = ["DataParallel", "rank", "shard", "size"]
