"""Reading batches from a database."""

from typing import Any

from paramreg.caffe2.python.helpers.common import Model


def db_input(model: Model, blobs_out: Any, batch_size: int, db: str, db_type: str) -> Any:
    """Open `db` in the init net, and read one batch from it in each run."""
    return model.TensorProtosDBInput(None, blobs_out, batch_size, db, db_type)
