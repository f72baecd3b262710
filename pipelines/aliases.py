"""Maps the names that data sets and models use for sequences and labels to `Role` and `Label`."""

from pipelines.tables import normalise_key
from pipelines.vocabulary import Label, Role

_ROLES = {Role.T1: "t1 t1n t1w", Role.T1C: "t1c t1ce t1gd t1wce", Role.T2: "t2 t2w", Role.FLAIR: "flair t2f t2flair"}
# A region labels the voxels that no later region overwrites: NE for the whole tumour, CORE for the tumour core.
_LABELS = {
    Label.CE: "ce et enhancing enhancingtumor enhancingtissue contrastenhancing",
    Label.NE: "ne snfh ed edema peritumoraledema wt wholetumor",
    Label.CORE: "core netc ncr necrosis tc tumorcore",
    Label.CAVITY: "cavity rc resectioncavity",
}


def normalise_label_name(name: str) -> str:
    """Return `normalise_key(name)` in American spelling."""
    return normalise_key(name).replace("tumour", "tumor").replace("oedema", "edema")


def parse_role(name: str) -> Role | None:
    """Return the role that `name` is an alias of, or None."""
    return next((role for role, names in _ROLES.items() if normalise_key(name) in names.split()), None)


def parse_label(name: str) -> Label | None:
    """Return the label that `name` is an alias of, or None."""
    return next((label for label, names in _LABELS.items() if normalise_label_name(name) in names.split()), None)
