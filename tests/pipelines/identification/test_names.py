import pytest

from pipelines.identification.names import Phase, parse_other_kind, parse_phase, parse_weighting
from pipelines.vocabulary import Role


@pytest.mark.parametrize(
    ("phase", "names"),
    [
        (
            Phase.BEFORE,
            [
                "AX T1 pre gd",
                "T1 non-contrast",
                "T1 before contrast",
                "T1 prä KM",
                "T1 w/out contrast",
                "T1 antes de contraste",
                "T1 ennen varjoainetta",
                "t1_se_tra_nativ",
                "T1 ohne KM",
                "T1 sans gado",
                "T1 sin contraste",
                "T1 utan kontrast",
                "T1 før kontrast",
                "T1 zonder contrast",
                "T1 sem contraste",
                "T1 bez kontrastu",
                "T1 przed kontrastem",
                "T1 kontrastsız",  # noqa: RUF001
                "T1 KONTRAST ÖNCESİ",
                "T1 S/C",
                "T1 Gd-",
                "T1 senza mdc",
            ],
        ),
        (
            Phase.AFTER,
            [
                "T1 post PRESAT",
                "T1 KM ohne FS",
                "T1 gado sans FS",
                "Ax T1+C",
                "t1_mprage_sag_KM",
                "3D T1 GADO",
                "T1 con contraste",
                "T1 med kontrast",
                "T1 varjoaine",
                "T1 injecté",
                "T1 mdc",
                "T1 post radial VIBE",
                "T1 PRE-BIOPSY +C",
                "T1 Gd-DTPA",
                "T1 Gd- DTPA",
                "T1 F/S/GD",
                "T1 kontrast sonrasi",
            ],
        ),
        (None, ["T1 post-op", "T1 AX posterior fossa", "T1 PRESAT", "BRAIN W/WO CONTRAST T1", "T1 pre/post"]),
        (None, ["T1 POST RESECTION", "T1 post-biopsy", "T1 post radiation"]),
    ],
)
def test_parse_phase_recognises_several_languages(phase, names):
    assert {name: parse_phase(name) for name in names} == dict.fromkeys(names, phase)


def test_parse_weighting_ignores_slice_thickness():
    names = {"FLAIR post 1mm": Role.FLAIR, "T2 3T 1.5mm": Role.T2, "FLAIRpost1mm": Role.FLAIR, "post 2mm": None}
    names |= {"AX T 1": Role.T1, "AXT1POST": Role.T1, "T1 1mm": Role.T1, "sT2W": Role.T2}
    assert {name: parse_weighting(name) for name in names} == names


def test_parse_other_kind_distinguishes_non_t1_gradient_echoes():
    non_t1_names = [
        "SmartBrain",
        "s3D_PCA",
        "Inhance 3D",
        "Venogram +C",
        "gre_fieldmap",
        "RefScan",
        "FAT: Ax T1 LAVA +C",
    ]
    assert all(map(parse_other_kind, [*non_t1_names, "t1_vibe_dixon_tra_F"]))
    assert not any(
        map(
            parse_other_kind,
            ["T1 postchemo", "FAT SAT T1", "WATER: Ax T1 +C", "t1_dixon_tra_W", "T1 intravenous contrast"],
        )
    )
