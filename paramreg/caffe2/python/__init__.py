"""The modules of `caffe2.python`, under their own names."""

import sys

from paramreg.caffe2.python._absent import AbsentModules

sys.meta_path.append(AbsentModules())
