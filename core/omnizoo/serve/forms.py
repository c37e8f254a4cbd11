"""An upload's multipart body as a dict. It is plain data, so it can pass to a replica."""

import io
import logging
import math
from typing import Any, cast

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from omnizoo.protocol.errors import RequestError
from omnizoo.work import current_work

_FORM_TYPE = "multipart/form-data"
_MOST_PARTS = 128
_MOST_FIELD_BYTES = 1 << 16
_STEP_BYTES = 1 << 18

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it would log what the client sent


def boundary_of(content_type: str | None) -> bytes:
    kind, parameters = parse_options_header(content_type)
    if kind.lower() != _FORM_TYPE.encode() or not parameters.get(b"boundary"):
        raise RequestError(f"The body must be {_FORM_TYPE} with a boundary, as `curl -F file=@talk.mp3` sends it.")
    return parameters[b"boundary"]


def parse_form(data: bytearray, boundary: bytes) -> dict[str, Any]:
    """`file` is bytes. Any other field is a string, or a list if it is repeated or has brackets in its name."""
    form = _Form()
    try:
        config = {"MAX_MEMORY_FILE_SIZE": math.inf, "UPLOAD_ERROR_ON_BAD_CTE": True}
        parser = FormParser(_FORM_TYPE, form.add_field, form.add_file, form.end, boundary, config=config)
        for start in range(0, len(data), _STEP_BYTES):
            current_work().check()
            parser.write(bytes(data[start : start + _STEP_BYTES]))
        parser.finalize()
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The body is not valid {_FORM_TYPE}: {str(error)[:200]}.") from None
    finally:  # the parser refers to itself, and would keep the file until a collection
        fields, form.fields = form.fields, {}
    if not form.is_whole:
        raise RequestError("The form ends before its closing boundary. Send all of it.")
    return fields


class _Form:
    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.is_whole = False
        self._num_parts = 0

    def add_field(self, field: Field) -> None:
        if field.field_name == b"file":
            raise RequestError("file must be an upload with a file name. With curl, put @ before the path.", "file")
        self._add_text(field.field_name, field.value or b"")

    def add_file(self, file: File) -> None:
        with cast(io.BytesIO, file.file_object) as buffer:
            content = buffer.getvalue()
        if file.field_name != b"file":
            self._add_text(file.field_name, content)
        elif "file" in self.fields:
            raise RequestError("A request takes one file. Send each in its own.", "file")
        else:
            self.fields["file"] = content

    def end(self) -> None:
        self.is_whole = True

    def _add_text(self, raw_name: bytes | None, content: bytes) -> None:
        name, bracket, _ = (raw_name or b"")[:100].decode(errors="replace").partition("[")
        self._num_parts += 1
        if self._num_parts >= _MOST_PARTS:
            raise RequestError(f"The form has {_MOST_PARTS} fields or more. Send fewer.")
        if name == "file" or len(content) > _MOST_FIELD_BYTES:
            raise _not_text(name)
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise _not_text(name) from None
        if not text:  # as a browser sends a control that was left alone
            return
        earlier = self.fields.get(name, [])
        values = [*(earlier if isinstance(earlier, list) else [earlier]), text]
        self.fields[name] = values if bracket or earlier else text


def _not_text(name: str) -> RequestError:
    return RequestError(
        f"The recording goes in one field named file, without brackets. Any other, such as {name!r}, must be "
        f"UTF-8 text of at most {_MOST_FIELD_BYTES} bytes.",
        name,
    )
