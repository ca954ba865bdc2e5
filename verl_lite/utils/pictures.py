"""A picture as its file's bytes. Pillow is imported only where one is opened."""

import base64
import hashlib
import io
import os
import tempfile
import threading
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

# Pillow knows many more, and starts other programs for some of them.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
EXIF_ORIENTATION = 0x0112
# What makes a picture upright, by its orientation.
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
TURNS |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
QUARTER_TURNS = (5, 6, 7, 8)
THUMBNAIL_SIDE = 160


class BadPicture(ValueError):
    """Why a picture cannot be used. The text follows the words "the picture"."""


@dataclass(frozen=True)
class Picture:
    """`size` is the width and height when upright. The bytes are in `held`, or at `path`, or else in the spool."""

    digest: bytes
    size: tuple[int, int]
    media_type: str
    held: bytes | None = field(default=None, repr=False, compare=False)
    path: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, data: bytes, max_pixels: int) -> "Picture":
        """Raises `BadPicture` unless all of the file can be decoded. Equal pictures that are in use are one object."""
        digest = hashlib.sha256(data).digest()
        picture = _in_use.get((digest, max_pixels))
        if picture is None:
            picture = cls(digest, *_inspect(data, max_pixels), held=data)
            _in_use[digest, max_pixels] = picture
        return picture

    def stored(self, path: Path | None) -> "Picture":
        """Without its bytes, which stay in their own file or go to the spool. Only this process can read it then."""
        if path is None:
            _spool.add(self.digest, self.data())
        return replace(self, held=None, path=str(path) if path else None)

    def carried(self) -> "Picture":
        """With its bytes, to be sent to another process."""
        return self if self.held else replace(self, held=self.data())

    def data(self) -> bytes:
        if self.held:
            return self.held
        if self.path is None:
            return _spool.read(self.digest)
        data = Path(self.path).read_bytes()
        if hashlib.sha256(data).digest() != self.digest:
            raise BadPicture(f"The picture {self.path} has changed since the run started.")
        return data

    def open(self) -> Any:
        """A Pillow image that is upright and in RGB. What is transparent becomes white, as in transformers."""
        from PIL import Image

        image = _in_8_bits(_upright(_opened(self.data())))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")

    def data_url(self) -> str:
        return _data_url(self.media_type, self.data())

    def thumbnail_url(self) -> str:
        image = self.open()
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        return _data_url("image/jpeg", bytes_of_image(image, "JPEG"))


def is_an_image(value: Any) -> bool:
    """Whether it is one of Pillow's."""
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def bytes_of_image(image: Any, file_format: str = "PNG") -> bytes:
    image = _in_8_bits(_upright(image))
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    image.save(file, file_format)
    return file.getvalue()


def bytes_of_data_url(url: str) -> bytes:
    head, _, encoded = url.partition(",")
    try:
        if head.endswith(";base64"):
            return base64.b64decode(encoded)
    except ValueError:
        pass
    raise BadPicture("is a data URL, but not in valid base64")


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _opened(data: bytes) -> Any:
    from PIL import Image

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # We have our own limit.
        return Image.open(io.BytesIO(data), formats=FORMATS)


def _upright(image: Any) -> Any:
    """Pillow's `exif_transpose` also writes the EXIF data anew, which fails for the odd tags that cameras leave."""
    from PIL import Image

    image.load()  # This turns a TIFF file, and removes its tag.
    turn = TURNS.get(image.getexif().get(EXIF_ORIENTATION))
    return image.transpose(Image.Transpose[turn]) if turn else image


def _in_8_bits(image: Any) -> Any:
    """Pillow would cut deeper values off at 255, and most would be white."""
    _refuse_32_bits(image)
    if not image.mode.startswith("I;16"):
        return image
    return image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")


def _refuse_32_bits(image: Any) -> None:
    if image.mode in ("I", "F"):
        raise BadPicture("has 32-bit values, and nothing says which of them is white. Convert it to 8 or 16 bits")


def _inspect(data: bytes, max_pixels: int) -> tuple[tuple[int, int], str]:
    from PIL import UnidentifiedImageError

    try:
        image = _opened(data)
        width, height = image.size
        if width * height > max_pixels:
            raise BadPicture(f"has {width:,} x {height:,} pixels, and data.max_image_pixels is {max_pixels:,}")
        _refuse_32_bits(image)
        # Pillow gives the size of a TIFF file as it is when upright.
        is_turned = image.format != "TIFF" and image.getexif().get(EXIF_ORIENTATION) in QUARTER_TURNS
        image.draft("L", (1, 1))  # A JPEG file is then decoded at an eighth of its size.
        image.load()
    except BadPicture:
        raise
    except UnidentifiedImageError:
        raise BadPicture(f"is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders share no base class.
        raise BadPicture(f"cannot be decoded: {error}") from None
    media_type = "image/jpeg" if image.format == "MPO" else image.get_format_mimetype()
    return (height, width) if is_turned else (width, height), media_type


class _Spool:
    """The pictures that data files hold inside them. Its file has no name, so even a killed run leaves none behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[bytes, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def add(self, digest: bytes, data: bytes) -> None:
        with self._lock:
            if digest in self._places:
                return
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
            self._places[digest] = (len(data), start)

    def read(self, digest: bytes) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), *self._places[digest])


_spool = _Spool()
_in_use: WeakValueDictionary[tuple[bytes, int], Picture] = WeakValueDictionary()
