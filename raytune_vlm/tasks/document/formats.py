"""The document formats by name."""

from typing import Any

from raytune_vlm.data.fields import Fields
from raytune_vlm.data.images import ImageReader
from raytune_vlm.settings import plug_in
from raytune_vlm.tasks.document.docvqa import docvqa_units, read_docvqa, table_document, table_units
from raytune_vlm.tasks.document.folders import lmdb_units, paired_units, read_cream, read_lmdb, read_sroie
from raytune_vlm.tasks.document.ocr.files import ocr_files
from raytune_vlm.tasks.document.page import clean, read_pairs
from raytune_vlm.tasks.document.records import Document, Format
from raytune_vlm.tasks.document.settings import DocumentSource

__all__ = ["FORMATS", "Document", "Format", "find_format", "ocr_files"]

FORMATS = {
    "cream": Format(lambda source, _: paired_units(source, ("image", "images"), ("meta",)), read_cream),
    "cream_lmdb": Format(lmdb_units, read_lmdb),
    "sroie": Format(
        lambda source, _: paired_units(source, ("img", "images"), ("box",), ("key", "entities")), read_sroie
    ),
    "docvqa": Format(docvqa_units, read_docvqa),
}


def find_format(name: str) -> Format:
    """A user's format is a function from a record to a Cream record that also has an `image`."""
    if isinstance(found := plug_in(name, FORMATS, "format"), Format):
        return found

    def read(record: Any, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
        fields = Fields(found(Fields(record, source.fields, labelled)))
        return table_document(clean(fields.get("id")), fields, source, images)._replace(questions=read_pairs(fields))

    return Format(lambda source, _: table_units(source, []), read)
