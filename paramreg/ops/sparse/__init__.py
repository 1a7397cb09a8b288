"""Reading, writing and summing rows by their ids."""

from paramreg.ops.sparse import bag_gradients, bags, lookups, scatters, segments, unique
