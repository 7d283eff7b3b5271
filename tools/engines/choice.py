"""Which engine runs a net, on which device and in which precision."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

from mscan.data_prep.errors import MscanError

ENGINE_NAMES = ("caffe", "torch")
PRECISIONS = ("fp32", "bf16")


def require_extra(extra: str, feature_name: str, *module_names: str) -> None:
    """Raise ``MscanError`` unless ``module_names``, which the packaging extra ``extra`` installs, can be found."""
    if not all(map(find_spec, module_names)):
        raise MscanError(
            f'{feature_name} needs the [{extra}] extra: in the mscan checkout, run pip install ".[{extra}]"'
        )


@dataclass(frozen=True)
class Engine:
    name: str = "caffe"
    device: str = "auto"
    precision: str = "fp32"

    def __post_init__(self) -> None:
        if self.name not in ENGINE_NAMES:
            raise MscanError(f"--engine {self.name}: expected {' or '.join(ENGINE_NAMES)}")
        if self.precision not in PRECISIONS:
            raise MscanError(f"--precision {self.precision}: expected {' or '.join(PRECISIONS)}")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise MscanError(f"--device {self.device}: expected auto, cpu, cuda or cuda:N")
        if self.name == "caffe" and self.precision != "fp32":
            raise MscanError(f"Caffe computes in fp32 only; --precision {self.precision} needs --engine torch")
        if self.name == "torch":
            require_extra("torch", "--engine torch", "torch", "numba")
