"""The JPEG processes that pydicom decodes only with a GPL library: 12-bit, lossless and JPEG-LS."""

import imagecodecs
import numpy as np
from pydicom import Dataset, encaps, uid

_DECODERS = {
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_decode,
    uid.JPEGLossless: imagecodecs.jpegsof3_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpegsof3_decode,
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
}


def frames_of(dataset: Dataset, count: int) -> np.ndarray:
    """The stored values, (frames, rows, columns) with perhaps a last axis of colours."""
    decode = _DECODERS.get(dataset.file_meta.TransferSyntaxUID)
    if decode is None:
        return dataset.pixel_array if count > 1 else dataset.pixel_array[None]
    if hasattr(encaps, "generate_frames"):
        encoded = encaps.generate_frames(dataset.PixelData, number_of_frames=count)
    else:  # MONAI Label needs pydicom 2.
        encoded = encaps.generate_pixel_data_frame(dataset.PixelData, count)
    values = np.stack([decode(frame) for frame in encoded])
    if dataset.get("PixelRepresentation") == 1:  # JPEG knows no sign, so the top stored bit is it.
        half = 1 << (dataset.BitsStored - 1)
        values = (values.astype(np.int32) + half) % (2 * half) - half
    return values
