import sys

from tests.support.peers import ROOT

sys.path.insert(0, str(ROOT / "examples"))  # As `python examples/<name>.py` does.
