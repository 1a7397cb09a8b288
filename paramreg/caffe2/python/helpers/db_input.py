"""Reading batches from a database."""

from typing import Any

from paramreg.caffe2.python.helpers.common import Model


def db_input(model: Model, blobs_out: Any, batch_size: int, db: str, db_type: str) -> Any:
    """Open `db` in the init net, and read one batch from it in each run."""
    reader = model.param_init_net.CreateDB([], f"dbreader_{db}", db=db, db_type=db_type)
    return model.net.TensorProtosDBInput(reader, blobs_out, batch_size=batch_size)
