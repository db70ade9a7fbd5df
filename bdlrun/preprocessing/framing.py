"""How a picture of any size becomes a square of pixels."""

from typing import NamedTuple

from PIL import Image


class Framing(NamedTuple):
    """The shorter side is scaled to `resize`, and a square of `size` is cut from the middle."""

    size: int
    resize: int
    interpolation: str

    def apply(self, image: Image.Image) -> Image.Image:
        """Sides and offsets are rounded as by torchvision, whose weights were trained so."""
        width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        left, top = (round((side - self.size) / 2) for side in (width, height))
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return image.crop((left, top, left + self.size, top + self.size))
