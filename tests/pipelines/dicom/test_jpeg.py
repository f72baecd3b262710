import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate, generate_frames

from pipelines.dicom.pixels import read_pixels, read_volume
from pipelines.errors import UnusableInputError
from tests.support.environment import find_debian_program, run_program
from tests.support.images import (
    create_noise,
    create_oblique_grid,
    create_series,
    read_stacks_in,
    save_images,
)


@pytest.mark.parametrize("option", ["+e1", "+el", "+ee", "+eb"])
def test_jpeg_processes_decode_and_lossy_ones_are_flagged(tmp_path, option):
    ramp = create_noise().with_array(
        (np.indices(create_oblique_grid().shape)[1:].sum(axis=0) * (8 if option == "+eb" else 100)).astype(np.uint16)
    )
    for path in save_images(create_series(volume=ramp), tmp_path).iterdir():
        assert run_program(find_debian_program("dcmcjpeg"), option, path, path).returncode == 0
    (stack,) = read_stacks_in(tmp_path)
    assert stack.series.header.is_lossy == (option in ("+ee", "+eb"))
    np.testing.assert_allclose(read_volume(stack).array, ramp.array, atol=3 * stack.series.header.is_lossy)


@pytest.mark.parametrize(
    "corrupt", [lambda stream: stream[:-60] + bytes(60), lambda stream: stream[:20] + bytes(8) + stream[28:]]
)
def test_jpeg_decoder_raises_on_damaged_stream(tmp_path, corrupt):
    (path,) = save_images(create_series()[:1], tmp_path).iterdir()
    run_program(find_debian_program("dcmcjpeg"), path, path)
    image = pydicom.dcmread(path)
    image.PixelData = encapsulate([corrupt(next(generate_frames(image.PixelData, number_of_frames=1)))])
    image.save_as(path)
    with pytest.raises(UnusableInputError, match="damaged or cut short"):
        read_pixels(path)
