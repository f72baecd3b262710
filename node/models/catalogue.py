"""The published models. URLs and layouts come from their authors, and checksums from projects that had the files."""

from dataclasses import dataclass, field

from pipelines.inference.manifest import Manifest, Member, Region
from pipelines.vocabulary import SEQUENCES, Label, Role


@dataclass(frozen=True)
class PublishedModel:
    """A model's manifest, and the archive that it is installed from."""

    manifest: Manifest
    url: str
    checksum: str
    """The archive's checksum, as `algorithm:hexdigest`."""
    default_members: tuple[str, ...] = ("nnunet",)
    upstream_directory: str = ""
    """The directory into which the authors' package downloads the model."""
    file_sha256: dict[str, str] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return self.url.partition("?")[0].rpartition("/")[2]


def _create_brats_members(dataset_id: int, dataset: str, suffix: str) -> list[Member]:
    v2_directory, folds = f"Dataset{dataset_id}_BraTS_2024_{dataset}", tuple("01234")
    return [
        Member(name=f"nnunet{suffix}", folder=f"{v2_directory}/nnUNetTrainer__nnUNetPlans__3d_fullres", folds=folds),
        Member(
            name=f"swin-unetr{suffix}",
            folder=f"{v2_directory}/nnUNetTrainer_SwinUNETR__nnUNetPlans__3d_fullres_SwinUNETR",
            network="swin-unetr",
            configuration="3d_fullres_SwinUNETR",
            folds=folds,
        ),
        Member(
            name=f"mednext{suffix}",
            folder=f"Task{dataset_id}_BraTS_2024_{dataset}/nnUNetTrainerV2_MedNeXt_L_kernel5__nnUNetPlansv2.1_trgSp_1x1x1",
            version=1,
            network="mednext",
            folds=folds,
            checkpoint="model_best.model",
        ),
    ]


_HD_BET = PublishedModel(
    Manifest(
        name="hd-bet",
        kind="brain",
        channels=(),
        orientation="LAS",
        stripped=False,
        members=(Member(configuration="3d_fullres_1x1x1_ps96x192x192_bs8"),),
        licence="CC BY-NC 4.0: for non-commercial use only",
        citation="Isensee et al., arXiv:1901.11341, 2019",
    ),
    "https://zenodo.org/records/14445620/files/release_v1.5.0.zip?download=1",
    "md5:f97a36f89f8eb3071ff05c6f9ac66b56",
    upstream_directory="~/hd-bet_params/release_2.0.0",
    file_sha256={
        "plans.json": "c4994d570255573277d57dfd2789a4c5c25dfe6c4c050625f1d186adbbcf8811",
        "dataset.json": "aad907d0ec0abbd49da7eabacf640a768efd83e8e96e8b60322a2739b7de766a",
        "fold_all/checkpoint_final.pth": "d31dc59b4c5fe0028070901870c44c0b526f48c507ce50804941344356df7b52",
    },
)
_HD_GLIO = PublishedModel(
    Manifest(
        name="hd-glio",
        channels=SEQUENCES,
        labels={1: Label.NE, 2: Label.CE},
        orientation="LAS",
        interpolation="cubic",
        members=(Member(version=1, folds=("0",), checkpoint="model_final_checkpoint.model"),),
        licence="CC BY 4.0",
        citation="Kickingereder et al., Lancet Oncology, 2019",
    ),
    "https://zenodo.org/record/4014850/files/hd_glio_v2_params.zip?download=1",
    "md5:65704898365b11630887389a90c10122",
)
_BRATS_2024 = PublishedModel(
    Manifest(
        name="brats2024",
        channels=(Role.T1C, Role.T1, Role.FLAIR, Role.T2),
        labels={1: Label.NE, 2: Label.CORE, 3: Label.CE, 4: Label.CAVITY},  # the values differ from the challenge's
        orientation="LAS",
        space="MNI152",
        members=(*_create_brats_members(242, "rGANs", ""), *_create_brats_members(241, "Real", "-real")),
        regions=(
            Region(name="WT", values=frozenset({1, 2, 3}), paints=1, min_voxels=50),
            Region(name="TC", values=frozenset({2, 3}), paints=2),
            Region(name="ET", values=frozenset({3}), paints=3),
            Region(name="RC", values=frozenset({4}), paints=4, min_voxels=50),
        ),
        licence="Not stated for the weights, which were trained on BraTS data. See doi:10.5281/zenodo.14001262",
        citation="Improved Multi-Task Brain Tumour Segmentation with Synthetic Data Augmentation",
    ),
    "https://zenodo.org/records/14001262/files/BraTS_2023_2024_code_with_weights.zip?download=1",
    "md5:024709c75f1246622c300dfd89fdebd2",
    default_members=("nnunet", "swin-unetr", "mednext"),
)
CATALOGUE = {published.manifest.name: published for published in (_HD_BET, _HD_GLIO, _BRATS_2024)}
