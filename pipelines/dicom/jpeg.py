"""A pydicom JPEG decoder plugin that uses libjpeg-turbo. GDCM aborts on some damaged streams and lacks 12-bit JPEG."""

from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

PLUGIN = "libjpeg-turbo"
SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
DECODER_DEPENDENCIES = dict.fromkeys(SYNTAXES, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    """Return whether the plugin decodes the transfer syntax `syntax`. Called by pydicom."""
    return syntax in SYNTAXES


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    """Return the little-endian pixels of the JPEG `stream`, at the bit depth of `runner`. Called by pydicom."""
    from imagecodecs import jpeg8_decode

    if b"\xff\xd9" not in stream[-8:]:  # libjpeg would pad a truncated stream with grey
        raise ValueError(f"The JPEG stream of {len(stream)} bytes has no end-of-image marker.")
    return bytes(jpeg8_decode(stream).astype(f"<u{runner.bits_allocated // 8}").tobytes())


for _syntax in SYNTAXES:
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))
