"""The identity of the software and the models, which every output records."""

from dataclasses import dataclass
from importlib.metadata import version

SOFTWARE = "glionode"
SOFTWARE_VERSION = version(SOFTWARE)
INTENDED_USE = "For research use; not a medical device."


@dataclass(frozen=True)
class ModelIdentity:
    """The weights and settings of a model that produced a result."""

    name: str
    weights_sha256: str
    caveat: str = ""
    """A limitation that the reader of any result must know."""
    mirroring: bool = False
    folds: tuple[str, ...] = ()
    device: str = ""
    """The device, runtime and precision. They are recorded, but are not part of `fingerprint`."""
    settings_sha256: str = ""
    """The hash of the manifest's and plans' settings. Empty for deepbet, which has none, and in results up to 0.3.0."""

    @property
    def fingerprint(self) -> str:
        """A key that must be equal for volumes to be comparable. The hash of the weights covers the choice of folds."""
        settings = f"-{self.settings_sha256[:8]}" if self.settings_sha256 else ""
        return f"{self.name}:{self.weights_sha256[:12]}{settings}{'+mirroring' if self.mirroring else ''}"

    @property
    def note(self) -> str:
        return f"{self.name}: {self.caveat}" if self.caveat else self.name


def get_model_name(fingerprint: str) -> str:
    """Return the model name in `fingerprint`."""
    return fingerprint.rpartition(":")[0]
