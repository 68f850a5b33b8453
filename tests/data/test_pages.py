"""Files of several pages, and images that a record holds as text."""

import base64
import hashlib
import io
import sys

import pytest
from PIL import Image, TiffImagePlugin

from raytune_vlm.data import images
from raytune_vlm.data.images import ImageReader, decode
from raytune_vlm.errors import RecordError, UserError

COLOURS = [(255, 0, 0), (0, 0, 255), (0, 255, 0)]


def saved(kind, count=1, size=(72, 36), **options):
    first, *rest = (Image.new("RGB", size, colour) for colour in COLOURS[:count])
    first.save(file := io.BytesIO(), kind, **({"save_all": True, "append_images": rest} if rest else {}), **options)
    return file.getvalue()


def colour(picture):
    return tuple(round(value / 255) * 255 for value in decode(picture.content).getpixel((9, 9)))


@pytest.mark.parametrize(("kind", "size"), [("PDF", (144, 72)), ("TIFF", (72, 36))])
def test_every_page_is_given_and_one_can_be_picked(tmp_path, kind, size):
    (tmp_path / "a").write_bytes(saved(kind, 3))
    reader = ImageReader(str(tmp_path))
    pages = reader.pages("a")
    assert [colour(page) for page in pages] == COLOURS and {(page.width, page.height) for page in pages} == {size}
    assert reader.pages("a#page=2") == [reader.load({"path": "a#page=2"})] == [reader.load("a", 2)] == [pages[1]]
    assert reader.pages(saved(kind, 3)) == pages and list(reader.seen) == [str(tmp_path / "a")]
    with pytest.raises(RecordError, match="image a: it has 3 pages; pick one by adding #page=N"):
        reader.load("a")
    for page in (0, 4):
        with pytest.raises(RecordError, match=f"no page {page}, only 3, counted from 1"):
            reader.pages(f"a#page={page}")


def test_the_limits_on_pages(monkeypatch):
    reader = ImageReader("")
    poster = reader.load(saved("PDF", size=(4096, 64)))
    assert (poster.width, poster.height) == (4096, 64)
    monkeypatch.setattr(images, "MAX_PAGES", 2)
    with pytest.raises(RecordError, match="3 pages, over the limit of 2"):
        reader.pages(saved("PDF", 3))
    assert colour(reader.load(saved("PDF", 3), 3)) == COLOURS[2]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_needs_its_frame_picked(kind):
    with pytest.raises(RecordError, match="it has 2 frames; pick one"):
        ImageReader("").pages(saved(kind, 2))
    assert colour(ImageReader("").load(saved(kind, 2), 2)) == COLOURS[1]


def with_thumbnail():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for subfile_type, size in enumerate([(72, 36), (18, 9)]):
            Image.new("RGB", size).save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    return file.getvalue()


@pytest.mark.parametrize("content", [saved("PNG"), saved("TIFF"), saved("MPO", 2), with_thumbnail()], ids=range(4))
def test_one_picture_keeps_its_bytes_and_key_whatever_previews_it_has(content):
    (picture,) = ImageReader("").pages(content)
    assert (picture.key, picture.content) == (hashlib.sha256(content).hexdigest()[:32], content)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"])
def test_base64_needs_no_prefix(kind):
    text = base64.b64encode(content := saved(kind)).decode()
    wrapped, safe = base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode().rstrip("=")
    for form in (text, wrapped, safe, f"data:image/x;base64,{text}", {"base64": text}, {"data": text}, {"bytes": text}):
        assert ImageReader("").load(form).content == content


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("QUJD" * 500, "embedded image: it is not a PNG"),
        ({"base64": "abcde"}, "embedded image: its base64 is damaged"),
        ({"name": "a.png"}, "must be a path, not {'name'"),
        (saved("PDF")[:200], "the PDF cannot be read"),
        (saved("TIFF", 2)[:8000], "cannot be decoded"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_gets_a_short_reason(reference, reason):
    with pytest.raises(RecordError, match=reason) as caught:
        ImageReader("").pages(reference)
    assert len(str(caught.value)) < 150


def test_a_pdf_names_its_extra_where_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(UserError, match=r"pip install '\.\[pdf\]'"):
        ImageReader("").load(saved("PDF"))
