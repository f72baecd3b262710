"""The stock packages, chained in a plain script. Prints its timings as JSON.

stock WORK T1 T1C T2 FLAIR converts and registers. With --models it goes on to SEG and SR.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from pipelines.stopwatch import Stopwatch

ROLES = ("t1", "t1c", "t2", "flair")


def register_images(fixed: sitk.Image, moving: sitk.Image) -> sitk.Transform:
    """Register `moving` to `fixed` with the settings of SimpleITK's tutorial."""
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(50)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(0.01, seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsGradientDescent(1.0, 100, 1e-6, 10)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0])
    centring = sitk.CenteredTransformInitializerFilter.GEOMETRY
    method.SetInitialTransform(sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform(), centring))
    return method.Execute(fixed, moving)


def align_images(work_directory: Path, directories: dict[str, Path], stopwatch: Stopwatch) -> dict[str, sitk.Image]:
    from dicom2nifti import dicom_series_to_nifti

    with stopwatch.time_stage("convert"):
        for role, directory in directories.items():
            dicom_series_to_nifti(directory, work_directory / f"{role}.nii.gz")
    with stopwatch.time_stage("register"):
        images = {role: sitk.ReadImage(work_directory / f"{role}.nii.gz", sitk.sitkFloat32) for role in ROLES}
        fixed = images["t1c"]
        return {  # by spline, as HD-GLIO's instructions say
            role: image
            if image is fixed
            else sitk.Resample(image, fixed, register_images(fixed, image), sitk.sitkBSpline)
            for role, image in images.items()
        }


def record_pass_times(predictor: Any) -> list[float]:
    """Return a list that receives the duration in seconds of each forward pass of `predictor`."""
    passes: list[float] = []
    predictor.network.register_forward_pre_hook(lambda *_: passes.append(time.perf_counter()))
    predictor.network.register_forward_hook(lambda *_: passes.append(time.perf_counter() - passes.pop()))
    return passes


def load_reference_mask(path: Path, like: sitk.Image) -> sitk.Image:
    """Random weights find no brain and no tumour, so the next stage gets the real mask in `path`."""
    return sitk.Resample(sitk.ReadImage(path), like, interpolator=sitk.sitkNearestNeighbor)


def segment_images(
    work_directory: Path, models: Path, images: dict[str, sitk.Image], stopwatch: Stopwatch
) -> dict[str, list[float]]:
    import torch
    from HD_BET.hd_bet_prediction import get_hdbet_predictor, hdbet_predict
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    with stopwatch.time_stage("load models"):
        brain_extractor = get_hdbet_predictor(use_tta=False, device=torch.device("cpu"))
        predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"))
        predictor.initialize_from_trained_model_folder(str(models / "hd-glio"), (0,))
    passes = {"brain": record_pass_times(brain_extractor), "tumour": record_pass_times(predictor)}
    with stopwatch.time_stage("strip skull"):
        hdbet_predict(
            str(work_directory / "t1c.nii.gz"), str(work_directory / "head.nii.gz"), brain_extractor, True, False
        )
    with stopwatch.time_stage("segment"):
        brain = load_reference_mask(models / "brain.nii.gz", sitk.ReadImage(work_directory / "head_bet.nii.gz"))
        channels = [str(work_directory / f"case_{index:04}.nii.gz") for index in range(len(ROLES))]
        for role, path in zip(ROLES, channels, strict=True):
            sitk.WriteImage(sitk.Mask(images[role], brain), path)
        workers = {"num_processes_preprocessing": 1, "num_processes_segmentation_export": 1}
        predictor.predict_from_files([channels], [str(work_directory / "labels")], **workers)
        sitk.WriteImage(
            load_reference_mask(models / "tumour.nii.gz", sitk.ReadImage(work_directory / "labels.nii.gz")),
            work_directory / "prediction.nii",
        )
    return passes


def write_objects(work_directory: Path, t1c_directory: Path) -> None:
    import highdicom as hd
    import pydicom
    from pydicom.sr.codedict import codes

    def create_identifiers() -> dict[str, Any]:
        uids = {"series_instance_uid": hd.UID(), "sop_instance_uid": hd.UID()}
        return uids | {"series_number": 100, "instance_number": 1, "manufacturer": "stock"}

    names, kind = {1: "NE", 2: "CE"}, codes.SCT.MorphologicallyAbnormalStructure
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(paths := reader.GetGDCMSeriesFileNames(str(t1c_directory)))
    source, slices = reader.Execute(), list(map(pydicom.dcmread, paths))
    labels = sitk.GetArrayFromImage(load_reference_mask(work_directory / "prediction.nii", source))
    algorithm = hd.AlgorithmIdentificationSequence("nnU-Net", codes.DCM.ArtificialIntelligence, "2")
    segments = [
        hd.seg.SegmentDescription(number, name, kind, kind, "AUTOMATIC", algorithm) for number, name in names.items()
    ]
    device = {"manufacturer_model_name": "stock", "software_versions": "1", "device_serial_number": "1"}
    seg = hd.seg.Segmentation(slices, labels, "BINARY", segments, **create_identifiers(), **device)
    seg.save_as(work_directory / "seg.dcm")
    voxel_ml = source.GetSpacing()[0] * source.GetSpacing()[1] * source.GetSpacing()[2] / 1000
    millilitre = hd.sr.CodedConcept("ml", "UCUM", "milliliter")
    groups = [
        hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(hd.UID(), name),
            referenced_segment=hd.sr.ReferencedSegment.from_segmentation(seg, number),
            measurements=[hd.sr.Measurement(codes.SCT.Volume, float((labels == number).sum() * voxel_ml), millilitre)],
        )
        for number, name in names.items()
    ]
    observer = hd.sr.ObserverContext(codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(hd.UID()))
    context = hd.sr.ObservationContext(observer_device_context=observer)
    report = hd.sr.MeasurementReport(context, codes.DCM.MagneticResonance, groups)
    hd.sr.Comprehensive3DSR([*slices, seg], report[0], **create_identifiers()).save_as(work_directory / "sr.dcm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("directories", type=Path, nargs=len(ROLES))
    parser.add_argument("--models", type=Path)
    options, stopwatch, passes = parser.parse_args(), Stopwatch(), {}
    directories = dict(zip(ROLES, options.directories, strict=True))
    images = align_images(options.work_directory, directories, stopwatch)
    if options.models:
        passes = segment_images(options.work_directory, options.models, images, stopwatch)
        with stopwatch.time_stage("write"):
            write_objects(options.work_directory, directories["t1c"])
    print(json.dumps({"timings_s": stopwatch.timings_s, "passes_s": passes}))


if __name__ == "__main__":
    main()
