"""Reading, writing and summing rows by their ids."""

from paramreg.ops.sparse import bags, lookups, scatters, segments
