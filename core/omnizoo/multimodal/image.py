"""vLLM's helpers for PIL images."""

from PIL import Image

__all__ = ["convert_image_mode", "rescale_image_size", "rgba_to_rgb"]


def rgba_to_rgb(
    image: Image.Image, background_color: tuple[int, int, int] | list[int] = (255, 255, 255)
) -> Image.Image:
    flat, layer = Image.new("RGB", image.size, tuple(background_color)), image.convert("RGBA")
    flat.paste(layer, mask=layer)
    return flat


def convert_image_mode(image: Image.Image, to_mode: str) -> Image.Image:
    """On the way to RGB, white shows through what is transparent."""
    if to_mode == "RGB" and image.has_transparency_data:
        return rgba_to_rgb(image)
    return image if image.mode == to_mode else image.convert(to_mode)


def rescale_image_size(image: Image.Image, size_factor: float, transpose: int = -1) -> Image.Image:
    """`transpose` is one of `PIL.Image.Transpose`, or -1 for none."""
    scaled = image.resize((int(image.width * size_factor), int(image.height * size_factor)))
    return scaled if transpose < 0 else scaled.transpose(Image.Transpose(transpose))
